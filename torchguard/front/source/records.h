// Makes the records of `checks/records.py`. All of this needs the GIL.
#pragma once

#include <torch/csrc/Device.h>

#include <map>

#include "call_site.h"
#include "ranges.h"
#include "ring.h"

namespace front {

class Records {
 public:
  explicit Records(const py::object& hook)
      : op_path_(hook.attr("op_path")), is_reshaped_(hook.attr("is_reshaped").cast<bool>()) {}

  // A record never changes, and a loop asks for the same ones again and again.
  py::object of(const Check& check, const CallSite& call_site) {
    if (is_reshaped_) return make(check, call_site);  // it also depends on the caller's variables
    const Key key = key_of(check, call_site);
    if (const auto known = made_.find(key); known != made_.end()) return known->second;
    const py::object record = make(check, call_site);
    if (made_.size() >= MOST_KEPT) std::exchange(made_, {});
    made_.emplace(key, record);
    return record;
  }

 private:
  using Key = c10::SmallVector<int64_t, 32>;
  static constexpr size_t MOST_KEPT = 512;

  // The record keeps the code objects and the weak reference alive, so their addresses stand for them.
  static Key key_of(const Check& check, const CallSite& call_site) {
    const auto address = [](const void* pointer) { return reinterpret_cast<int64_t>(pointer); };
    Key key{address(check.range), address(call_site.module.ptr()), check.dim, check.ignore.value_or(0),
            check.is_last_unread};
    for (const at::Tensor* tensor : {&check.values, &check.compacted, check.subject ? check.subject : &check.values}) {
      key.append({static_cast<int64_t>(tensor->scalar_type()), tensor->get_device(), tensor->dim()});
      key.append(tensor->sizes().begin(), tensor->sizes().end());
    }
    for (const auto& [code, offset] : call_site.calls) key.append({address(code.ptr()), offset});
    return key;
  }

  // As `records.make`.
  py::object make(const Check& check, const CallSite& call_site) const {
    const py::handle range = check.range->declared;
    const py::object argument = ATTRIBUTE(range, argument), shape = shape_of(check.values);
    const py::object high = check.subject ? py::cast(check.high) : py::cast(INFINITY);
    const py::object dim = py::bool_(ATTRIBUTE(range, shows_dim)) ? py::cast(check.dim) : py::none();
    const py::object requirement = named_tuple(LINK(Requirement), ATTRIBUTE(range, kind), argument, check.low, high,
                                               check.ignore, dim, /*remark=*/"");
    const py::object passed_shape =
        is_reshaped_ ? LINK(shape_as_passed)(argument, checked(THPVariable_Wrap(check.values))) : shape;
    const bool has_subject = py::bool_(ATTRIBUTE(range, shows_subject));
    const at::Tensor& described = has_subject ? *check.subject : check.values;
    return named_tuple(LINK(Record), op_path_, requirement, shape, passed_shape, shape_of(described),
                       dtype_of(described), checked(THPDevice_New(described.device())), has_subject,
                       call_site.in_python(), packing_of(check));
  }

  static py::object packing_of(const Check& check) {
    const py::object digested_shape = is_large(check) ? py::object(shape_of(check.compacted)) : py::none();
    py::tuple never_read = ATTRIBUTE(check.range->declared, never_read);
    if (check.is_last_unread) never_read = never_read + py::make_tuple(check.values.numel() - 1);
    return named_tuple(LINK(Packing), digested_shape, /*is_marked=*/false, never_read, check.range->ascends);
  }

  const py::object op_path_;
  const bool is_reshaped_;
  std::map<Key, py::object> made_;
};

}  // namespace front
