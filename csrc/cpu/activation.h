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

// The normal distribution function, given exp(-x^2 / 2). Abramowitz and Stegun 7.1.26: within 1e-7.
FAS_INLINE Floats normal_cdf(Floats x, Floats bell) {
  const Floats t = 1.0f / (1.0f + 0.231641888f * bits_as<Floats>(bits_as<Words>(x) & 0x7fffffff));
  const Floats tail =
      ((((0.530702715f * t - 0.726576014f) * t + 0.710706871f) * t - 0.142248368f) * t + 0.127414796f) * (t * bell);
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

}  // namespace fas::FAS_ISA
