// A GELU from tables of cubics that AVX-512 holds in registers, for results that are rounded to 16 bits or fewer.
// It takes a third of the instructions, and is within 1e-4 of the value and the slope.
#pragma once

#include "activation.h"
#include "storage.h"

#if defined(__AVX512F__)
namespace fas::FAS_ISA {

// Piece i stands for a function of a = (i + r) / PIECES_A_UNIT, with r from -1/2 to 1/2. The last piece is zero.
struct Cubics {
  static constexpr int PIECES = 2 * LANES<float>;
  static constexpr float PIECES_A_UNIT = 4, END = (PIECES - 1) / PIECES_A_UNIT;
  Floats coefficients[4][2];  // from the highest power of r down, for each half of the pieces

  // Through the Chebyshev nodes, which are r = +-NEAR and +-FAR.
  template <class Function> static Cubics of(Function function) {
    constexpr float NEAR = 0.19134172f, FAR = 0.46193977f, GAP = FAR * FAR - NEAR * NEAR;
    Cubics made;
    for (int half = 0; half < 2; ++half) {
      const Floats piece = lane_numbers<float>(std::make_index_sequence<LANES<float>>()) + float(half * LANES<float>);
      const auto at = [&](float r) { return piece < PIECES - 1.0f ? function((piece + r) / PIECES_A_UNIT) : Floats{}; };
      const auto even = [&](float r) { return (at(r) + at(-r)) / 2; };
      const auto odd = [&](float r) { return (at(r) - at(-r)) / (2 * r); };
      const Floats cubic = (odd(FAR) - odd(NEAR)) / GAP, square = (even(FAR) - even(NEAR)) / GAP;
      made.coefficients[0][half] = cubic;
      made.coefficients[1][half] = square;
      made.coefficients[2][half] = odd(NEAR) - cubic * NEAR * NEAR;
      made.coefficients[3][half] = even(NEAR) - square * NEAR * NEAR;
    }
    return made;
  }

  FAS_INLINE Floats operator()(Floats a) const {
    constexpr float ROUNDER = 0x1p23f;  // leaves the piece in the low bits
    const Floats piece = a * PIECES_A_UNIT + ROUNDER, r = a * PIECES_A_UNIT - (piece - ROUNDER);
    const auto coefficient = [&](int i) FAS_LAMBDA {
      return Floats(_mm512_permutex2var_ps(coefficients[i][0], __m512i(piece), coefficients[i][1]));
    };
    return ((coefficient(0) * r + coefficient(1)) * r + coefficient(2)) * r + coefficient(3);
  }
};

// Either GELU is x gate(x) with gate(x) = 1 - gate(-x), so the tables need only hold what it does at -|x|.
struct TabledGelu {
  Cubics gate, slope;

  FAS_INLINE Activation<Floats> operator()(Floats x) const {
    const Floats a = _mm512_min_ps(_mm512_abs_ps(x), splat(Cubics::END)), slope_below = slope(a);
    const Floats positive = _mm512_max_ps(Floats{}, x);  // in this order a NaN comes through
    return {positive - a * gate(a), x < 0 ? slope_below : 1.0f - slope_below};
  }
};

template <Activation<Floats> (*Gelu)(Floats)> __attribute__((noinline)) const TabledGelu& tabled() {
  static const TabledGelu table{Cubics::of([](Floats a) { return Gelu(-a).value / -a; }),
                                Cubics::of([](Floats a) { return Gelu(-a).slope; })};
  return table;
}

}  // namespace fas::FAS_ISA
#endif
