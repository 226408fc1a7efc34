// The two forms of GELU, each with its derivative.
#pragma once

#include "simd.h"

namespace fas::FAS_ISA {

template <class V> struct Activation {
  V value, slope;
};

template <class V> FAS_INLINE Activation<V> quick_gelu(V x) {
  using T = Element<V>;
  const V t = x * T(-1.702);
  const V gate = T(1) / (T(1) + Exp()(t > T(80) ? splat(T(80)) : t));
  return {x * gate, gate - t * gate * (T(1) - gate)};
}

// The normal distribution function, given exp(-x^2 / 2). A minimax fit within 3e-9: an error of one
// rounding unit would have the same sign in thousands of channels, and show in a deep model.
FAS_INLINE Floats normal_cdf(Floats x, Floats bell) {
  const Floats t = 1.0f / (1.0f + 0.3125f * bits_as<Floats>(bits_as<Words>(x) & 0x7fffffff));
  const Floats tail = t * bell *
                      polynomial(t, 0.0447919481f, -0.25212878f, 0.465727329f, -0.230201259f, 0.252405971f,
                                 0.0913896188f, 0.128015175f);
  return x < 0 ? tail : 1.0f - tail;
}

FAS_INLINE Vec<double> normal_cdf(Vec<double> x, Vec<double>) {
  for (int i = 0; i < LANES<double>; ++i) x[i] = 0.5 * __builtin_erfc(x[i] * -0.70710678118654752);
  return x;
}

template <class V> FAS_INLINE Activation<V> exact_gelu(V x) {
  using T = Element<V>;
  const V bell = Exp()(T(-0.5) * x * x), cdf = normal_cdf(x, bell);
  return {x * cdf, cdf + T(0.39894228040143268) * x * bell};
}

// Within 3e-4 of exact_gelu, for values that are about to be rounded to 8 bits.
FAS_INLINE Floats rough_gelu(Floats x) {
  const Floats above = x < -4.0f ? splat(-4.0f) : x, within = above > 4.0f ? splat(4.0f) : above;
  return above * (0.5f + within * polynomial(within * within, 2.36809039e-8f, -1.65264057e-6f, 4.92374961e-5f,
                                             -8.29202408e-4f, 8.86554017e-3f, -6.48466446e-2f, 0.398172155f));
}

}  // namespace fas::FAS_ISA
