"""An operator written in HIP, for a ROCm torch."""

import torch

from kiln_hip import _torchkiln  # written by torchkiln when it builds

torch.ops.load_library(_torchkiln.library_path("_C"))


def square(x):
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
    return torch.ops.kiln_hip.square(x, stream)
