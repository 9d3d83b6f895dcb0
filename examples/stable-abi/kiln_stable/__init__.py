"""An operator on torch's stable ABI."""

import torch

from kiln_stable import _torchkiln  # written by torchkiln when it builds

torch.ops.load_library(_torchkiln.library_path("_C"))

negate = torch.ops.kiln_stable.negate
