#include <hip/hip_runtime.h>

#include <cstdint>

__global__ void square_kernel(const float* x, float* out, int64_t count) {
  const int64_t i = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) {
    out[i] = x[i] * x[i];
  }
}

hipError_t launch_square(const float* x, float* out, int64_t count, hipStream_t stream) {
  constexpr int threads = 256;
  square_kernel<<<(count + threads - 1) / threads, threads, 0, stream>>>(x, out, count);
  return hipGetLastError();
}
