// Turns a Python dict into a kernel's argument struct. No torch header is involved, so one
// build serves every torch version. Python has checked the tensors and allocated the outputs.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <string>
#include <type_traits>
#include <vector>

#include "block.h"
#include "histogram.h"
#include "style.h"

namespace fas {

namespace py = pybind11;

// A tensor becomes its address. One that is None or not given is null; every number must be given.
template <class T> void read_field(T& field, py::handle value, const char* name) {
  static const py::handle data_ptr = PyUnicode_InternFromString("data_ptr");
  if constexpr (std::is_pointer_v<T>) {
    if (value && !value.is_none()) field = reinterpret_cast<T>(value.attr(data_ptr)().template cast<std::uintptr_t>());
  } else if (!value) {
    throw py::type_error(std::string("the kernel needs the argument ") + name);
  } else if constexpr (std::is_enum_v<T>) {
    field = T(value.cast<i64>());
  } else {
    field = value.cast<T>();
  }
}

// Each of these fills a struct, and returns how many of the names it knew.
#define FAS_FIELD(name)                                              \
  {                                                                  \
    static const py::handle key = PyUnicode_InternFromString(#name); \
    const py::handle value = PyDict_GetItem(given.ptr(), key.ptr()); \
    read_field(fields.name, value, #name);                           \
    known += bool(value);                                            \
  }
#define FAS_FIELDS(Struct, LIST)                                          \
  inline std::size_t read_fields(Struct& fields, const py::dict& given) { \
    std::size_t known = 0;                                                \
    LIST(FAS_FIELD)                                                       \
    return known;                                                         \
  }

// clang-format off
#define FAS_HISTOGRAM(F) \
  F(x) F(weight) F(centers) F(widths) F(batch) F(height) F(width) F(channels) F(bins) F(theta) F(dtype) F(y) \
  F(grad_y) F(grad_x) F(grad_weight) F(grad_centers) F(grad_widths) F(grad_z) F(partials) F(groups)
#define FAS_STYLE(F) \
  F(tokens) F(domains) F(samples) F(length) F(channels) F(dtype) F(token_space) F(coefficients) F(loss) \
  F(grad_loss) F(grad_tokens) F(matrices) F(partials)
#define FAS_JUNCTION(F) \
  F(batch) F(tokens) F(prefix_tokens) F(dim) F(up_width) F(down_width) F(eps) F(mask_scale) F(dtype) \
  F(residual) F(branch) F(scale) F(prefix) F(patches) F(mask) F(up_weight) F(up_bias) F(norm_weight) F(norm_bias) \
  F(down_weight) F(down_bias) F(total) F(normed) F(next_prefix) F(next_patches) F(unit) F(inverse_deviation) \
  F(projected) F(grad_total) F(grad_normed) F(grad_next_prefix) F(grad_next_patches) F(grad_residual) \
  F(grad_branch) F(grad_prefix) F(grad_patches) F(grad_parameters)
#define FAS_ATTENTION(F) F(qkv) F(out) F(grad_out) F(grad_qkv) F(batch) F(tokens) F(heads) F(size) F(scale) F(dtype)
#define FAS_CLASS_ATTENTION(F) F(x) F(weight) F(bias) F(out) F(batch) F(tokens) F(dim) F(heads) F(size) F(dtype)
#define FAS_QUANTIZE(F) F(values) F(codes) F(ranges) F(rows) F(columns) F(dtype)
#define FAS_QUANTIZE_WEIGHT(F) F(weight) F(codes) F(scales) F(sums) F(outputs) F(inputs) F(in_pairs) F(dtype)
#define FAS_LINEAR(F) \
  F(x) F(weight) F(transposed) F(codes) F(code_scales) F(code_sums) F(product) F(ranges) F(bias) F(y) F(slopes) \
  F(in_pairs) F(rows) F(inputs) F(outputs) F(epilogue) F(dtype)
// clang-format on

FAS_FIELDS(Histogram, FAS_HISTOGRAM)
FAS_FIELDS(Style, FAS_STYLE)
FAS_FIELDS(Junction, FAS_JUNCTION)
FAS_FIELDS(Attention, FAS_ATTENTION)
FAS_FIELDS(ClassAttention, FAS_CLASS_ATTENTION)
FAS_FIELDS(Quantize, FAS_QUANTIZE)
FAS_FIELDS(QuantizeWeight, FAS_QUANTIZE_WEIGHT)
FAS_FIELDS(Linear, FAS_LINEAR)

template <class Args> Args read_struct(const py::dict& given) {
  Args fields{};
  if (read_fields(fields, given) != given.size()) throw py::type_error("the kernel was given an unknown argument");
  return fields;
}

// Kernels with their arguments, to be run in order. Each takes the context.
struct Launches {
  std::vector<std::function<void(i64)>> kernels;
};

// Defines `name(context, fields)`. The context is the thread count or the CUDA stream, and the fields a dict.
// Given Launches for a context, it runs nothing and appends itself.
template <class Args> void define(py::module_& module, const char* name, void (*run)(const Args&, i64)) {
  module.def(name, [run](i64 context, const py::dict& given) {
    const Args fields = read_struct<Args>(given);
    py::gil_scoped_release unlocked;
    run(fields, context);
  });
  module.def(name, [run](Launches& launches, const py::dict& given) {
    launches.kernels.push_back([run, fields = read_struct<Args>(given)](i64 context) { run(fields, context); });
  });
}

}  // namespace fas
