// style_loss: its arguments and its formulas. V is a scalar on a GPU and a vector on a CPU.
//
// With Z[d] the N x C tokens of one sample in domain d, the loss is a multiple of
// sum_d |G[d] - mean G|^2, and Z[d]'s gradient a multiple of Z[d] (G[d] - mean G). Either space
// turns Gram matrices, in place, into the coefficients that the backward pass multiplies by.
//
// Channel space: D Gram matrices of C x C, and gradient[d] = Z[d] coefficients[d].
// Token space:   one of DN x DN, over the basis U = [Z[0], Z[1] - Z[0], ...], and
//                gradient = coefficients U. What the domains share is only in U's first block, whose
//                square drops out on paper instead of in floating point.
#pragma once

#include "base.h"

namespace fas {

struct Style {
  const void* tokens;  // [D, n, N, C] of `dtype`
  i64 domains, samples, length, channels;
  DType dtype;
  i64 token_space;
  void* coefficients;  // n * grams() matrices of side() x side(); null if no gradient is wanted
  void *loss, *grad_loss, *grad_tokens;
  // On a GPU only, where cuBLAS takes the products.
  float* matrices;  // the basis, the Gram matrices or the unweighted gradient, by kernel
  float* partials;  // each block's share of the loss

  FAS_INLINE i64 grams() const { return token_space ? 1 : domains; }
  FAS_INLINE i64 side() const { return token_space ? domains * length : channels; }
  FAS_INLINE double gram_scale() const { return 1.0 / double(length * channels); }
  FAS_INLINE double loss_scale() const { return 2.0 / double((domains - 1) * samples); }
  FAS_INLINE double gradient_scale() const { return 4 * loss_scale() * gram_scale(); }

  // Where row `row` of a sample's DN rows begins in `tokens`.
  FAS_INLINE i64 row_offset(i64 sample, i64 row) const {
    return ((row / length * samples + sample) * length + row % length) * channels;
  }
};

// One entry of every domain's Gram matrix: get(d) and put(d, value). Returns its share of the loss.
template <class T, class Get, class Put> static FAS_INLINE auto channel_coefficients(i64 domains, Get get, Put put) {
  using V = decltype(get(0));
  const V first = get(0);  // measured from here, equal domains give exactly zero
  V mean{}, loss{};
  for (i64 d = 1; d < domains; ++d) mean += get(d) - first;
  mean *= T(1) / T(domains);
  for (i64 d = 0; d < domains; ++d) {
    const V deviation = get(d) - first - mean;
    put(d, deviation);
    loss += deviation * deviation;
  }
  return loss;
}

// One entry of every N x N block of U U^T: get(a, b) and put(a, b, value). Returns its share of
// sum_ab c[a,b] |Z[a] Z[b]^T|^2, where c = I - 1/D.
template <class T, class Get, class Put> static FAS_INLINE auto token_coefficients(i64 domains, Get get, Put put) {
  using V = decltype(get(0, 0));
  const T share = T(1) / T(domains);
  const V shared = get(0, 0);
  V loss{};
  for (i64 a = domains - 1; a >= 0; --a) {  // every row reads row 0, so that is overwritten last
    const V left = a ? get(a, 0) : V{};
    V on_shared{};
    loss += (T(a == 0) - share) * left * left;
    for (i64 b = 1; b < domains; ++b) {
      const T c = T(a == b) - share;
      const V both = a ? get(a, b) : V{};
      const V right = get(0, b) + both;
      const V rest = left + right;  // Z[a] Z[b]^T without the shared part
      on_shared += c * right;
      loss += c * (T(2) * shared * both + rest * rest);
      put(a, b, c * (shared + rest));
    }
    put(a, 0, on_shared);
  }
  return loss;
}

}  // namespace fas
