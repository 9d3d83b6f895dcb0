#include "axpy.h"

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

template <typename T>
__global__ void axpy_kernel(T a, const T* x, const T* y, T* out, int64_t count) {
  const int64_t i = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) {
    out[i] = a * x[i] + y[i];
  }
}

at::Tensor axpy_gpu(double a, const at::Tensor& x, const at::Tensor& y) {
  check_axpy_inputs(x, y);
  const c10::DeviceGuard on_device(x.device());
  const at::Tensor xs = x.contiguous(), ys = y.contiguous();
  at::Tensor out = at::empty_like(xs);
  const int64_t count = out.numel();
  if (count == 0) {
    return out;
  }
  constexpr int threads = 256;
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  AT_DISPATCH_FLOATING_TYPES(xs.scalar_type(), "axpy_gpu", [&] {
    axpy_kernel<scalar_t><<<(count + threads - 1) / threads, threads, 0, stream>>>(
        a, xs.const_data_ptr<scalar_t>(), ys.const_data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), count);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}
