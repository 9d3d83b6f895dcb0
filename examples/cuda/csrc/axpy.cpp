#include "axpy.h"

#include <torch/library.h>

static at::Tensor axpy_cpu(double a, const at::Tensor& x, const at::Tensor& y) {
  check_axpy_inputs(x, y);
  const at::Tensor xs = x.contiguous(), ys = y.contiguous();
  at::Tensor out = at::empty_like(xs);
  AT_DISPATCH_FLOATING_TYPES(xs.scalar_type(), "axpy_cpu", [&] {
    const scalar_t* x_data = xs.const_data_ptr<scalar_t>();
    const scalar_t* y_data = ys.const_data_ptr<scalar_t>();
    scalar_t* out_data = out.data_ptr<scalar_t>();
    for (int64_t i = 0, count = out.numel(); i < count; ++i) {
      out_data[i] = static_cast<scalar_t>(a) * x_data[i] + y_data[i];
    }
  });
  return out;
}

TORCH_LIBRARY(kiln_cuda, m) {
  m.def("axpy(float a, Tensor x, Tensor y) -> Tensor");
  m.impl("axpy", c10::DispatchKey::CPU, &axpy_cpu);
#ifdef TORCHKILN_WITH_GPU
  m.impl("axpy", c10::DispatchKey::CUDA, &axpy_gpu);
#endif
}
