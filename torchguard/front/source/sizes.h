// The fast path of a fallback rule: the upper bounds of `reroute/sizes.py`, each held against a threshold.
#pragma once

#include "policy.h"
#include "ranges.h"

namespace front {

// The members are those of `sizes.Of`, in the same order.
enum class Of {
  SIZES,
  EXTENT,
  NUMBERS,
  LARGEST,
  INVERSE,
  IS_FLOAT64,
  IS_EXPANDED,
  IS_HALF,
  NEEDS_GRAD,
  HAS_A_SIZE_OF_1,
  HAS_64_MODULO_128
};

inline double magnitude_of(const c10::IValue& number) {
  if (number.isInt()) return std::abs(static_cast<double>(number.toInt()));
  return number.isDouble() ? std::abs(number.toDouble()) : INFINITY;
}

struct Factor {
  Of of;
  size_t argument;
  int64_t start, stop;

  Factor(py::handle factor, const py::object& position)
      : of(static_cast<Of>(factor.attr("of").cast<int>())),
        argument(position(factor.attr("argument")).cast<size_t>()),
        start(factor.attr("start").cast<int64_t>()),
        stop(factor.attr("stop").cast<int64_t>()) {}

  double in(Arguments arguments) const {
    const c10::IValue& value = arguments[argument];
    if (value.isNone()) return 0;
    if (value.isTensor()) return value.toTensor().defined() ? of_tensor(value.toTensor()) : 0;
    if (of == Of::INVERSE) return std::max(1.0, 1 / magnitude_of(value));
    double result = of == Of::LARGEST ? 0 : 1;
    for (const c10::IValue& number : value.isList() ? value.toListRef() : Arguments(value)) {
      result = of == Of::LARGEST ? std::max(result, magnitude_of(number)) : result * (1 + magnitude_of(number));
    }
    return result;
  }

  double of_tensor(const at::Tensor& tensor) const {
    if (of == Of::IS_FLOAT64) return tensor.scalar_type() == at::kDouble;
    if (of == Of::IS_HALF) return tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16;
    if (of == Of::NEEDS_GRAD) return tensor.requires_grad();
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    if (of == Of::IS_EXPANDED) return std::find(strides.begin(), strides.end(), 0) != strides.end();
    const auto from_the_front = [&](int64_t dim) { return std::min(dim < 0 ? dim + tensor.dim() : dim, tensor.dim()); };
    double product = 1, reach = 1;
    for (int64_t dim = std::max<int64_t>(0, from_the_front(start)); dim < from_the_front(stop); ++dim) {
      if ((of == Of::HAS_A_SIZE_OF_1 && sizes[dim] == 1) || (of == Of::HAS_64_MODULO_128 && sizes[dim] % 128 == 64))
        return 1;
      product *= std::max<int64_t>(1, sizes[dim]);
      reach += static_cast<double>(sizes[dim]) * strides[dim];
    }
    return of == Of::EXTENT ? std::max(product, reach) : of == Of::SIZES ? product : 0;
  }
};

class SizeFastPath {
 public:
  explicit SizeFastPath(const py::object& hook)
      : rule_name_(hook.attr("rule_name")), is_counted_(hook.attr("is_counted").cast<bool>()) {
    for (const py::handle test : hook.attr("tests")) {
      Test& added = tests_.emplace_back(Test{{}, test.attr("below").cast<double>()});
      for (const py::handle factor : test.attr("factors")) added.factors.emplace_back(factor, hook.attr("position"));
    }
  }

  // If it passes, the call has been counted.
  bool passes(Arguments arguments) const {
    for (const Test& test : tests_) {
      double product = 1;
      for (const Factor& factor : test.factors) product *= factor.in(arguments);
      if (!(product < test.below)) return false;
    }
    if (is_counted_) {
      const Gil gil;
      if (const py::object policy = policy_for(rule_name_); !policy.is_none()) count_check(policy, rule_name_);
    }
    return true;
  }

 private:
  struct Test {
    std::vector<Factor> factors;
    double below;
  };

  const py::object rule_name_;
  const bool is_counted_;
  std::vector<Test> tests_;
};

}  // namespace front
