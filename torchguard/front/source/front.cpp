// Kernels that stand in front of the hot hooks, and only let ordinary calls pass. Python describes each op to them.
// Any other call goes to a second op with the same signature, whose kernel is the hook in Python.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "sizes.h"
#include "values.h"

namespace front {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet BELOW(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
constexpr DispatchKeySet BELOW_AUTOGRAD =
    DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::AutogradOther) - DispatchKeySet(DispatchKey::BackendSelect);

class Kernel : public c10::OperatorKernel {
 protected:
  explicit Kernel(const py::object& hook)
      : key_(c10::parseDispatchKey(hook.attr("key").cast<std::string>())),
        python_op_(
            c10::Dispatcher::singleton().findSchemaOrThrow(hook.attr("python_op").cast<std::string>().c_str(), "")),
        argument_count_(python_op_.schema().arguments().size()) {}

  Arguments arguments_on(const torch::jit::Stack& stack) const { return torch::jit::last(stack, argument_count_); }

  // A compiler's dispatcher calls a kernel with all of a call's keys, and not just those from the kernel's own on.
  bool is_called_as_usual(DispatchKeySet keys) const { return keys.highestPriorityTypeId() == key_; }

  void ask_python(DispatchKeySet keys, torch::jit::Stack* stack) const {
    is_called_as_usual(keys) ? python_op_.redispatchBoxed(keys, stack)
                             : python_op_.callBoxedForDispatchKey(key_, *stack);
  }

  const DispatchKey key_;

 private:
  const c10::OperatorHandle python_op_;
  const size_t argument_count_;
};

class ValueKernel final : public Kernel {
 public:
  explicit ValueKernel(const py::object& hook) : Kernel(hook), fast_path_(hook) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
    const DispatchKey backend = (keys & BELOW).highestPriorityTypeId();
    const bool has_real_data =
        is_called_as_usual(keys) && (backend == DispatchKey::CPU || backend == DispatchKey::CUDA);
    Copies recorded;
    if (!has_real_data ||
        !(is_paused || fast_path_.passes(arguments_on(*stack), backend == DispatchKey::CPU, recorded))) {
      return ask_python(keys, stack);
    }
    const Pause pause;
    try {
      op.redispatchBoxed(keys & BELOW, stack);
    } catch (const std::exception&) {
      if (recorded.empty()) throw;
      ValueFastPath::answer_for(recorded);
    }
  }

 private:
  ValueFastPath fast_path_;
};

class SizeKernel final : public Kernel {
 public:
  explicit SizeKernel(const py::object& hook)
      : Kernel(hook),
        fast_path_(hook),
        is_composite_(hook.attr("is_composite").cast<bool>()),
        concerns_cpu_(hook.attr("concerns_cpu").cast<bool>()),
        concerns_gpu_(hook.attr("concerns_gpu").cast<bool>()) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
    const bool is_above_autograd = key_ != DispatchKey::BackendSelect;
    const DispatchKeySet below = keys & (is_above_autograd ? BELOW_AUTOGRAD : BELOW);
    const DispatchKey backend = (below - DispatchKeySet(DispatchKey::ADInplaceOrView)).highestPriorityTypeId();
    const bool is_on_cpu = backend == DispatchKey::CPU;
    const bool passes =
        is_called_as_usual(keys) && !keys.has(DispatchKey::PythonDispatcher) &&
        (is_on_cpu || backend == DispatchKey::CUDA) &&
        (!(is_on_cpu ? concerns_cpu_ : concerns_gpu_) || is_paused || fast_path_.passes(arguments_on(*stack)));
    if (!passes) return ask_python(keys, stack);
    // As in `dispatcher.py`: autograd has the same kernel under another of its keys.
    const bool needs_autograd = is_above_autograd && !is_composite_;
    op.redispatchBoxed(needs_autograd ? below | DispatchKeySet(DispatchKey::AutogradOther) : keys & BELOW, stack);
  }

 private:
  const SizeFastPath fast_path_;
  const bool is_composite_, concerns_cpu_, concerns_gpu_;
};

// The kernel stays for as long as the library that is returned.
template <class K>
std::unique_ptr<torch::Library> add_kernel(const py::object& hook) {
  const DispatchKey key = c10::parseDispatchKey(hook.attr("key").cast<std::string>());
  auto library = std::make_unique<torch::Library>(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  auto kernel = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<K>(hook));
  library->impl(hook.attr("op_name").cast<std::string>().c_str(), std::move(kernel));
  return library;
}

}  // namespace
}  // namespace front

PYBIND11_MODULE(torchguard_front, module) {
  pybind11::class_<torch::Library>(module, "Registration", pybind11::module_local());
  module.def("link", [](pybind11::object links) { front::links = links.release(); });
  module.def("add_value_kernel", front::add_kernel<front::ValueKernel>);
  module.def("add_size_kernel", front::add_kernel<front::SizeKernel>);
  module.def("is_paused", [] { return front::is_paused; });
}
