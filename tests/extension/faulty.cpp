// A small CUDA extension with a common fault: it launches a block of (1, 1, depth), where z may be at most 64,
// and never checks the result. It calls the runtime as nvcc's generated code does, so g++ alone can build it.
#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>
#if __has_include(<torch/library.h>)
#include <torch/library.h>
#endif

struct dim3 { unsigned x, y, z; };
extern "C" int cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream);

static void kernel() {}

static void launch(int64_t depth) {
  cudaLaunchKernel((const void *)kernel, {8, 8, 1}, {1, 1, (unsigned)depth}, nullptr, 0, nullptr);
}

static at::Tensor scale(const at::Tensor &x) {
  launch(x.size(-1));
  return x;
}

#ifdef TORCH_LIBRARY
TORCH_LIBRARY(faulty, library) { library.def("scale", scale); }
#endif

PYBIND11_MODULE(faulty, module) { module.def("launch", launch); }
