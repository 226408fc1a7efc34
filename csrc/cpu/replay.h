// What replaying a recorded pass needs: its launches in one call, and a quick look at whether a model has changed.
#pragma once

#include "../common/bind.h"

namespace fas {

// Calls visit(object) on all that the holders refer to, until it returns false. A holder is a dict, a class with
// its attributes, or an instance with its class and attributes. None marks where each one ends.
template <class Visit> bool visit_contents(const py::list& holders, Visit visit) {
  for (const py::handle holder : holders) {
    py::object table;
    if (PyDict_Check(holder.ptr())) {
      table = py::reinterpret_borrow<py::object>(holder);
    } else if (PyType_Check(holder.ptr())) {
      table = py::reinterpret_borrow<py::object>(reinterpret_cast<PyTypeObject*>(holder.ptr())->tp_dict);
    } else {
      if (!visit(py::type::handle_of(holder))) return false;
      table = py::reinterpret_steal<py::object>(PyObject_GenericGetDict(holder.ptr(), nullptr));
      if (!table) throw py::error_already_set();
    }
    PyObject *key, *value;
    for (Py_ssize_t position = 0; table && PyDict_Next(table.ptr(), &position, &key, &value);)
      if (!visit(key) || !visit(value)) return false;
    if (!visit(Py_None)) return false;
  }
  return true;
}

inline py::list contents(const py::list& holders) {
  py::list found;
  visit_contents(holders, [&](py::handle object) {
    found.append(object);
    return true;
  });
  return found;
}

// By identity, and without touching the objects themselves, few of which are in any cache.
inline bool have_contents(const py::list& holders, const py::list& expected) {
  Py_ssize_t seen = 0;
  const Py_ssize_t count = PyList_GET_SIZE(expected.ptr());
  const auto is_next = [&](py::handle object) {
    return seen < count && PyList_GET_ITEM(expected.ptr(), seen++) == object.ptr();
  };
  return visit_contents(holders, is_next) && seen == count;
}

inline void run_launches(const Launches& launches, i64 threads) {
  py::gil_scoped_release unlocked;
  for (const auto& kernel : launches.kernels) kernel(threads);
}

inline void define_replay(py::module_& module) {
  py::class_<Launches>(module, "Launches", py::module_local()).def(py::init()).def("run", run_launches);
  module.def("contents", contents);
  module.def("have_contents", have_contents);
}

}  // namespace fas
