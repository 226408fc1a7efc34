// What replaying a recorded pass needs: its launches in one call, and a quick look at whether a model has changed.
#pragma once

#include "../common/bind.h"

namespace fas {

// Calls visit(object) on all that the holders refer to, until it returns false. A holder is a list, a dict, a
// class with its attributes, or an instance with its class and attributes. None marks where each one ends.
template <class Visit> bool visit_contents(const py::list& holders, Visit visit) {
  constexpr Py_ssize_t AHEAD = 16;
  const Py_ssize_t count = PyList_GET_SIZE(holders.ptr());
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (i + AHEAD < count) __builtin_prefetch(PyList_GET_ITEM(holders.ptr(), i + AHEAD));
    PyObject *holder = PyList_GET_ITEM(holders.ptr(), i), *table = nullptr, *key, *value;
    if (PyDict_Check(holder)) {
      table = holder;
    } else if (PyType_Check(holder)) {
      table = reinterpret_cast<PyTypeObject*>(holder)->tp_dict;
    } else if (PyList_Check(holder)) {
      for (Py_ssize_t j = 0; j < PyList_GET_SIZE(holder); ++j)
        if (!visit(PyList_GET_ITEM(holder, j))) return false;
    } else {
      if (!visit(py::type::handle_of(holder))) return false;
      if (!(table = PyObject_GenericGetDict(holder, nullptr))) throw py::error_already_set();
      Py_DECREF(table);  // the instance keeps it
    }
    if (table && PyDict_GET_SIZE(table)) {
      for (Py_ssize_t position = 0; PyDict_Next(table, &position, &key, &value);)
        if (!visit(key) || !visit(value)) return false;
    }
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
