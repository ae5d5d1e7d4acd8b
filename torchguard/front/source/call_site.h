// Where a call came from, read from Python's stack. All of this needs the GIL.
#pragma once

#include "python.h"

namespace front {

// It is false beyond the outermost.
class Frame {
 public:
  static Frame innermost() { return Frame(py::reinterpret_borrow<py::object>(as_object(PyEval_GetFrame()))); }

  explicit operator bool() const { return bool(object_); }
  Frame caller() const { return Frame(py::reinterpret_steal<py::object>(as_object(PyFrame_GetBack(raw())))); }
  py::object code() const { return py::reinterpret_steal<py::object>(as_object(PyFrame_GetCode(raw()))); }
  py::handle file() const { return reinterpret_cast<PyCodeObject*>(code().ptr())->co_filename; }
  int offset() const { return PyFrame_GetLasti(raw()); }
  int line() const { return PyFrame_GetLineNumber(raw()); }
  py::object self() const { return py::object(ATTRIBUTE(object_, f_locals))["self"]; }
  bool is_a_module_call() const { return code().is(LINK(CALL_CODE)); }

  py::object role() const {
    PyObject* known = PyDict_GetItem(LINK(roles).ptr(), file().ptr());
    return known ? py::reinterpret_borrow<py::object>(known) : py::object(LINK(roles)[file()]);
  }

 private:
  explicit Frame(py::object object) : object_(std::move(object)) {}
  static PyObject* as_object(void* pointer) { return static_cast<PyObject*>(pointer); }
  PyFrameObject* raw() const { return reinterpret_cast<PyFrameObject*>(object_.ptr()); }

  py::object object_;
};

// As `stack.site`, in words.
inline py::object site() {
  for (Frame frame = Frame::innermost(); frame; frame = frame.caller()) {
    const py::object role = frame.role();
    if (role.is(LINK(USER)) || role.is(LINK(LIBRARY))) return LINK(site_text)(frame.file(), frame.line());
  }
  return py::reinterpret_borrow<py::object>(LINK(UNKNOWN_SITE));
}

// As `call_sites.capture`: torch's entry point, the nearest lines of a library and of the user, and the nearest module.
struct CallSite {
  c10::SmallVector<std::pair<py::object, int>, 6> calls;  // each a code object and an offset
  py::object module;                                      // a weak reference, or null

  CallSite() {
    bool has_library_line = false;
    Frame frame = Frame::innermost();
    for (; frame && !frame.role().is(LINK(USER)); frame = frame.caller()) {
      if (frame.is_a_module_call()) {
        note_module_of(frame);
      } else if (!has_library_line && !frame.role().is(LINK(OWN))) {
        calls.emplace_back(frame.code(), frame.offset());
        has_library_line = frame.role().is(LINK(LIBRARY));
      }
    }
    if (frame) calls.emplace_back(frame.code(), frame.offset());
    for (int64_t left = as_int(LINK(MOST_FRAMES_TO_A_MODULE)); left > 0 && frame && !module; --left) {
      frame = frame.caller();
      if (frame && frame.is_a_module_call()) note_module_of(frame);
    }
  }

  void note_module_of(const Frame& call) {
    if (!module) module = checked(PyWeakref_NewRef(call.self().ptr(), nullptr));
  }

  py::object in_python() const {
    py::tuple pairs(calls.size());
    for (size_t at = 0; at < calls.size(); ++at) pairs[at] = py::make_tuple(calls[at].first, calls[at].second);
    const py::tuple modules = module ? py::tuple(py::make_tuple(module)) : py::tuple();
    return named_tuple(LINK(CallSite), pairs, modules, /*traced=*/py::none(), /*is_whole=*/false);
  }
};

}  // namespace front
