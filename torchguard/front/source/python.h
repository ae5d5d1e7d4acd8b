// Python's objects, as the front uses them. All of this needs the GIL.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pythoncapi_compat.h>

namespace front {

namespace py = pybind11;

// `object.name`, with a string that is made only once.
#define ATTRIBUTE(object, name)                                \
  py::handle(object).attr([] {                                 \
    static PyObject* text = PyUnicode_InternFromString(#name); \
    return py::handle(text);                                   \
  }())

// The module `links` has all that the front needs of the package. Each name is looked up once, and never released.
inline py::handle links;
#define LINK(name)                                                           \
  [] {                                                                       \
    static const py::handle value = py::object(links.attr(#name)).release(); \
    return value;                                                            \
  }()

// pybind11's own takes longer, for the sake of threads that move between interpreters.
class Gil {
 public:
  ~Gil() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_ = PyGILState_Ensure();
};

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A NamedTuple, given all its fields in order. Its own constructor would run Python code.
template <class... Fields>
py::object named_tuple(py::handle type, Fields&&... fields) {
  auto* kind = reinterpret_cast<PyTypeObject*>(type.ptr());
  py::object result = checked(kind->tp_alloc(kind, sizeof...(fields)));
#if PY_VERSION_HEX >= 0x030E0000
  reinterpret_cast<PyTupleObject*>(result.ptr())->ob_hash = -1;  // not computed yet
#endif
  Py_ssize_t at = 0;
  const auto add = [&](py::handle field) { PyTuple_SET_ITEM(result.ptr(), at++, field.inc_ref().ptr()); };
  (add(py::detail::object_or_cast(std::forward<Fields>(fields))), ...);
  return result;
}

inline int64_t as_int(py::handle number) { return PyLong_AsLongLong(number.ptr()); }

inline py::tuple shape_of(const at::Tensor& tensor) {
  py::tuple shape(tensor.dim());
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) shape[dim] = tensor.size(dim);
  return shape;
}

inline bool says_yes(py::handle question) { return py::bool_(checked(PyObject_CallNoArgs(question.ptr()))); }

inline bool any_says_yes(py::handle questions) {
  for (const py::handle question : py::reinterpret_borrow<py::tuple>(questions)) {
    if (says_yes(question)) return true;
  }
  return false;
}

// In a `catch`: the exception as Python would have seen it.
inline py::error_already_set caught_error() {
  torch::translate_exception_to_python(std::current_exception());
  return py::error_already_set();
}

}  // namespace front
