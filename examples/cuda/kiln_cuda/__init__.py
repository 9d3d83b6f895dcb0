"""`axpy(a, x, y)` is `a * x + y`, on the CPU and, under a CUDA or ROCm torch, on the GPU."""

import torch

from . import _torchkiln  # written by torchkiln when it builds

torch.ops.load_library(_torchkiln.library_path("_C"))

axpy = torch.ops.kiln_cuda.axpy.default
has_gpu_code = _torchkiln.has_gpu_code()


@torch.library.register_fake(axpy)
def _axpy_fake(a, x, y):
    """Tells torch.compile the shape, dtype and strides of the result, without computing it."""
    torch._check(x.shape == y.shape, lambda: "x and y must have one shape")
    return x.new_empty(x.shape)


def _remember(ctx, inputs, output):
    ctx.a = inputs[0]


def _axpy_backward(ctx, grad):
    return None, ctx.a * grad, grad


torch.library.register_autograd(axpy, _axpy_backward, setup_context=_remember)
