// The ranges of `checks/rule.py`, what they come to in one call, and testing values against them.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/max.h>
#include <ATen/ops/min.h>
#include <ATen/ops/stack.h>

#include "python.h"

namespace front {

using Arguments = c10::ArrayRef<c10::IValue>;
using Position = std::optional<size_t>;  // of an argument

struct Range {
  py::object declared;  // for what only a record needs
  size_t values;
  Position size_of, dim_in, ignore_in, last_is_unread_if;
  int64_t dim;
  bool wraps, may_equal_the_size, ascends;

  // `position` takes an argument's name, or None.
  Range(const py::object& range, const py::object& position)
      : declared(range),
        values(position(range.attr("values")).cast<size_t>()),
        size_of(position(range.attr("size_of")).cast<Position>()),
        dim_in(position(range.attr("dim_in")).cast<Position>()),
        ignore_in(position(range.attr("ignore_in")).cast<Position>()),
        last_is_unread_if(position(range.attr("last_is_unread_if")).cast<Position>()),
        dim(range.attr("dim").cast<int64_t>()),
        wraps(range.attr("wraps").cast<bool>()),
        may_equal_the_size(range.attr("may_equal_the_size").cast<bool>()),
        ascends(range.attr("ascends").cast<bool>()) {}
};

struct Check {
  const Range* range;
  at::Tensor values, compacted;
  const at::Tensor* subject = nullptr;  // whose size sets the range
  int64_t dim = 0, low = 0, high = std::numeric_limits<int64_t>::max();
  std::optional<int64_t> ignore = std::nullopt;
  bool is_last_unread = false;
};

using Checks = c10::SmallVector<Check, 3>;

// As `tensors.compact`.
inline at::Tensor compact(const at::Tensor& values) {
  const auto strides = values.strides();
  if (std::find(strides.begin(), strides.end(), 0) == strides.end()) return values;
  at::DimVector sizes(values.sizes());
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (!strides[dim]) sizes[dim] = 1;
  }
  return values.as_strided(sizes, strides);
}

// It needs the GIL.
inline bool is_large(const Check& check) { return check.compacted.numel() > as_int(LINK(SMALL)); }

inline bool add_check(const Range& range, const at::Tensor& values, int64_t dim, Arguments arguments, Checks& checks) {
  const bool holds_indices = values.scalar_type() == at::kLong || values.scalar_type() == at::kInt;
  if (!holds_indices || !values.numel() || values.is_neg() || !(values.is_cpu() || values.is_cuda())) return false;
  if (range.ascends && (values.dim() != 1 || values.numel() < 2 || !values.stride(0))) return false;
  Check check{&range, values, compact(values)};
  if (range.size_of) {
    const at::Tensor& subject = arguments[*range.size_of].toTensor();
    if (!subject.numel() || dim < -subject.dim() || dim >= subject.dim()) return false;
    check.subject = &subject;
    check.dim = dim < 0 ? dim + subject.dim() : dim;
    check.low = range.wraps ? -subject.size(dim) : 0;
    check.high = subject.size(dim) - (range.may_equal_the_size ? 0 : 1);
  }
  if (range.ignore_in) check.ignore = arguments[*range.ignore_in].toInt();
  check.is_last_unread = range.last_is_unread_if && arguments[*range.last_is_unread_if].toBool();
  checks.push_back(std::move(check));
  return true;
}

// False for a call that is out of the ordinary, such as an empty one.
inline bool add_checks(const Range& range, Arguments arguments, Checks& checks) {
  const c10::IValue& values = arguments[range.values];
  if (values.isTensor()) {
    const int64_t dim = range.dim_in ? arguments[*range.dim_in].toInt() : range.dim;
    return add_check(range, values.toTensor(), dim, arguments, checks);
  }
  int64_t dim = 0;
  bool has_a_mask = false;
  for (const c10::IValue& item : values.toListRef()) {
    if (item.isTensor() && item.toTensor().defined()) {
      if (item.toTensor().scalar_type() == at::kBool) {
        has_a_mask = true;
      } else if (!add_check(range, item.toTensor(), dim, arguments, checks)) {
        return false;
      }
    }
    ++dim;
  }
  return !has_a_mask || checks.empty();
}

inline at::Tensor without_ignored(const Check& check) {
  if (!check.ignore) return check.compacted;
  const at::Tensor wide = check.compacted.to(at::kLong);
  return wide.masked_fill(wide.eq(*check.ignore), check.low);
}

inline at::Tensor extremes_of(const Check& check) {
  const auto [least, most] = at::aminmax(without_ignored(check));
  return at::stack({least, most});
}

// As `records._digest`: the extremes, each followed by its flat position.
inline at::Tensor digest_of(const Check& check) {
  const at::Tensor flat = without_ignored(check).reshape(-1);
  const auto [least, least_at] = at::min(flat, 0);
  const auto [most, most_at] = at::max(flat, 0);
  return at::stack({least.to(at::kLong), least_at, most.to(at::kLong), most_at});
}

template <class Index>
bool holds_for(const Check& check, const Index* values, int64_t count) {
  if (check.range->ascends && !std::is_sorted(values, values + count)) return false;
  const int64_t low = check.low, high = check.high, ignore = check.ignore.value_or(low);
  return std::all_of(values, values + count,
                     [&](int64_t value) { return (low <= value && value <= high) || value == ignore; });
}

inline bool holds(const Check& check, const at::Tensor& on_host) {
  const auto values = on_host.expect_contiguous();
  if (values->scalar_type() == at::kInt) return holds_for(check, values->const_data_ptr<int32_t>(), values->numel());
  return holds_for(check, values->const_data_ptr<int64_t>(), values->numel());
}

}  // namespace front
