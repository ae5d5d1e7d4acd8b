// Copies to a device's ring, which is Python's: `checks/ring.py` makes it, makes room in it, and reads it.
#pragma once

#include <ATen/ops/copy_ops.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python.h"

namespace front {

constexpr int64_t WORD = sizeof(int64_t);

struct Copy {
  at::Tensor source;
  at::Tensor destination;
  int64_t first_word = 0;  // in the ring

  int64_t words() const { return (source.numel() * source.element_size() + WORD - 1) / WORD; }

  void start(bool is_waited_for) {
    at::_ops::copy_::redispatch(c10::DispatchKeySet(c10::DispatchKey::CUDA), destination, source, !is_waited_for);
  }
};

using Copies = c10::SmallVector<Copy, 3>;
using RecordOfEach = c10::SmallVector<py::object, 3>;  // None for a copy that is read at once

inline py::handle dtype_of(const at::Tensor& tensor) {
  return reinterpret_cast<PyObject*>(torch::getTHPDtype(tensor.scalar_type()));
}

inline at::Tensor place_in(const at::Tensor& memory, const Copy& copy) {
  const c10::DispatchKeySet on_cpu(c10::DispatchKey::CPU);
  at::Tensor place =
      at::detail::make_tensor<c10::TensorImpl>(c10::Storage(memory.storage()), on_cpu, copy.source.dtype());
  place.unsafeGetTensorImpl()->set_sizes_contiguous(copy.source.sizes());
  place.unsafeGetTensorImpl()->set_storage_offset(copy.first_word * WORD / copy.source.element_size());
  return place;
}

// As `Store.add`, for all the copies or none, and without starting them.
// It needs the GIL, which stands in for the ring's lock until the room has been taken.
inline bool reserve(Copies& copies, const RecordOfEach& records) {
  const py::handle ring = PyDict_GetItem(LINK(rings).ptr(), py::int_(copies.front().source.get_device()).ptr());
  if (!ring || says_yes(py::object(ATTRIBUTE(ring, is_locked)))) return false;
  const py::list segments = ATTRIBUTE(ring, _segments), retired = ATTRIBUTE(ring, _retired);
  py::list segment = segments[segments.size() - 1];
  auto free = as_int(ATTRIBUTE(ring, _free));
  for (Copy& copy : copies) {
    copy.first_word = std::exchange(free, free + copy.words());
  }
  const bool has_slots = static_cast<int64_t>(segment.size() + copies.size()) <= as_int(ATTRIBUTE(ring, most_slots));
  if (!has_slots || free > as_int(ATTRIBUTE(ring, _end))) return false;
  ATTRIBUTE(ring, _free) = free;

  const at::Tensor& memory = THPVariable_Unpack(py::object(ATTRIBUTE(ring, memory)).ptr());
  int64_t* words = memory.data_ptr<int64_t>();
  // The ring is too large for the CPU's caches, so ask now for the words that a like call would stamp next.
  __builtin_prefetch(words + free, /*for_writing=*/1);
  __builtin_prefetch(words + free + copies.front().words() - 1, /*for_writing=*/1);
  for (size_t at = 0; at < copies.size(); ++at) {
    Copy& copy = copies[at];
    const int64_t first = copy.first_word, last = first + copy.words() - 1;
    words[first] = words[last] = as_int(LINK(STAMP));
    copy.destination = place_in(memory, copy);
    segment.append(
        named_tuple(LINK(Slot), records[at], ring, first, last, shape_of(copy.source), dtype_of(copy.source)));
    if (const auto size = retired.size()) PyList_SetSlice(retired.ptr(), size - 1, size, nullptr);
  }
  return true;
}

}  // namespace front
