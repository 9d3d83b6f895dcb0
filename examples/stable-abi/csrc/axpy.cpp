#include "axpy.h"

#include <torch/csrc/stable/library.h>

template <typename T>
static void axpy_loop(T a, const Tensor& x, const Tensor& y, Tensor& out) {
  const T* x_data = x.const_data_ptr<T>();
  const T* y_data = y.const_data_ptr<T>();
  T* out_data = out.mutable_data_ptr<T>();
  for (int64_t i = 0, count = out.numel(); i < count; ++i) {
    out_data[i] = a * x_data[i] + y_data[i];
  }
}

static Tensor axpy_cpu(double a, const Tensor& x, const Tensor& y) {
  check_axpy_inputs(x, y);
  const Tensor xs = torch::stable::contiguous(x), ys = torch::stable::contiguous(y);
  Tensor out = torch::stable::new_empty(xs, xs.sizes());
  if (xs.scalar_type() == ScalarType::Float) {
    axpy_loop<float>(a, xs, ys, out);
  } else {
    axpy_loop<double>(a, xs, ys, out);
  }
  return out;
}

STABLE_TORCH_LIBRARY(kiln_stable, m) {
  m.def("axpy(float a, Tensor x, Tensor y) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(kiln_stable, CPU, m) {
  m.impl("axpy", TORCH_BOX(&axpy_cpu));
}
