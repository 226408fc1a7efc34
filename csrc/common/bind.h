// Turns a Python call into a kernel's argument struct. No torch header is involved, so one build
// serves every torch version. Python has checked the tensors and allocated the outputs.
#pragma once

#include <pybind11/pybind11.h>

#include <type_traits>
#include <utility>

#include "base.h"

namespace fas {

namespace py = pybind11;

// Converts to whichever type the struct's field has: a tensor to its address, None to null.
struct Field {
  py::handle value;
  py::handle data_ptr;

  template <class T> operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      if (value.is_none()) return nullptr;
      return reinterpret_cast<T>(value.attr(data_ptr)().template cast<std::uintptr_t>());
    } else if constexpr (std::is_enum_v<T>) {
      return T(value.cast<i64>());
    } else {
      return value.cast<T>();
    }
  }
};

template <class Args, std::size_t... I> Args unpack(const py::args& args, std::index_sequence<I...>) {
  static const py::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  if (args.size() != sizeof...(I) + 1) throw py::type_error("wrong number of kernel arguments");
  return Args{Field{args[I + 1], data_ptr}...};
}

// Defines `name(context, *fields)`. The context is the thread count or the CUDA stream, and every
// field of Args is eight bytes wide.
template <class Args> void define(py::module_& module, const char* name, void (*run)(const Args&, i64)) {
  module.def(name, [run](const py::args& args) {
    const Args fields = unpack<Args>(args, std::make_index_sequence<sizeof(Args) / 8>());
    const i64 context = args[0].cast<i64>();
    py::gil_scoped_release unlocked;
    run(fields, context);
  });
}

}  // namespace fas
