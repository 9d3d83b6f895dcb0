#include <torch/extension.h>

torch::Tensor swish(const torch::Tensor& x, double beta) {
  return x * torch::sigmoid(beta * x);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("swish", &swish, "x * sigmoid(beta * x)", py::arg("x"), py::arg("beta") = 1.0);
}
