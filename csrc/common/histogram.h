// cdc_histogram: its arguments and its formulas. V is a scalar on a GPU and a vector on a CPU.
#pragma once

#include "base.h"

namespace fas {

// x, y and their gradients have `dtype`. The rest is fp64 if they are, and otherwise fp32.
// The forward pass leaves the gradients null.
struct Histogram {
  const void* x;        // [B, H, W, C]
  const void* weight;   // [C, C, 3, 3]
  const void* centers;  // [C, K]
  const void* widths;   // [C, K]
  i64 batch, height, width, channels, bins;
  double theta;
  DType dtype;
  void *y, *grad_y;  // [B, H, W, C * K]
  void *grad_x, *grad_weight, *grad_centers, *grad_widths;
  // Working memory, on a GPU only.
  float* grad_z;    // [B, H, W, C]
  float* partials;  // [groups, parameter_count()]: each block's sums, added later in a fixed order
  i64 groups;

  FAS_INLINE i64 weight_count() const { return channels * channels * 9; }
  FAS_INLINE i64 outputs() const { return channels * bins; }
  FAS_INLINE i64 parameter_count() const { return weight_count() + 2 * outputs(); }
};

constexpr int CENTRE_TAP = 4;

// The central difference folds into the centre tap, so that one convolution does both.
template <class T> static FAS_INLINE T folded_weight(const T* taps, int tap, T theta) {
  if (tap != CENTRE_TAP) return taps[tap];
  T sum = 0;
  for (int t = 0; t < 9; ++t) sum += taps[t];
  return taps[tap] - theta * sum;
}

// How many of i - 1, i and i + 1 lie in [0, size).
static FAS_INLINE int window_span(i64 i, i64 size) { return 1 + (i > 0) + (i + 1 < size); }

template <class V, class T, class Exp> static FAS_INLINE V bin_value(V z, T center, T width, Exp exp) {
  const V u = (z - center) * width;
  return exp(-u * u);
}

template <class V> struct BinGradient {
  V z;  // the centre's gradient is its negative
  V width;
};

template <class V, class T, class Exp>
static FAS_INLINE BinGradient<V> bin_gradient(V z, T center, T width, V grad, Exp exp) {
  const V offset = z - center;
  const V grad_u = bin_value(z, center, width, exp) * (offset * width) * (grad * -2.0f);
  return {grad_u * width, grad_u * offset};
}

// Writes one parameter's gradient. total(i) is the sum of column i of `partials`, whose columns are
// the folded weight, the centres and the widths.
template <class T, class Total>
static FAS_INLINE void write_parameter_gradient(const Histogram& h, i64 i, Total total) {
  const i64 bin = i - h.weight_count();
  if (bin < 0) {
    static_cast<T*>(h.grad_weight)[i] = T(total(i) - h.theta * total(i - i % 9 + CENTRE_TAP));
  } else if (bin < h.outputs()) {
    static_cast<T*>(h.grad_centers)[bin] = T(total(i));
  } else {
    static_cast<T*>(h.grad_widths)[bin - h.outputs()] = T(total(i));
  }
}

}  // namespace fas
