// Calls a guarded op from a thread of its own and waits for it. Loaded with ctypes.PyDLL, it holds the GIL meanwhile.
#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros.h>

#include <thread>

extern "C" void select_on_another_thread() {
  std::thread([] { at::zeros({3}).index_select(0, at::zeros({1}, at::kLong)); }).join();
}
