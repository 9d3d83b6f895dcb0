#pragma once

#include <torch/types.h>

inline void check_axpy_inputs(const at::Tensor& x, const at::Tensor& y) {
  TORCH_CHECK(x.sizes() == y.sizes(), "x and y must have one shape");
  TORCH_CHECK(x.device() == y.device(), "x and y must be on one device");
  TORCH_CHECK(x.scalar_type() == y.scalar_type(), "x and y must have one dtype");
}

at::Tensor axpy_gpu(double a, const at::Tensor& x, const at::Tensor& y);
