// Vectors of the width that this translation unit is compiled for, and arithmetic on them.
//
// Every kernel is compiled once for each instruction set, into the namespace FAS_ISA. Kernels use no
// inline function from outside that namespace, std:: included, unless it is static or always inlined:
// the linker keeps one copy of such a function, and it might keep the AVX-512 one.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "../common/base.h"

#define FAS_UNROLL _Pragma("GCC unroll 32")
#define FAS_LAMBDA __attribute__((always_inline))

namespace fas::FAS_ISA {

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif

template <class T, int Bytes> struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T> using Vec = typename VectorOf<T, VECTOR_BYTES>::type;
template <class T> constexpr int LANES = VECTOR_BYTES / sizeof(T);
template <class V> using Element = std::decay_t<decltype(V{}[0])>;

using u16 = std::uint16_t;
using u32 = std::uint32_t;
using Floats = Vec<float>;
using Words = Vec<u32>;

template <class To, class From> FAS_INLINE To bits_as(From from) {
  To to;
  static_assert(sizeof to == sizeof from);
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T> FAS_INLINE Vec<T> splat(T value) { return value - Vec<T>{}; }

template <class V> FAS_INLINE V read(const void* from) {
  typedef V Unaligned __attribute__((aligned(1), may_alias));
  return *static_cast<const Unaligned*>(from);
}

template <class V> FAS_INLINE void write(void* to, V value) {
  typedef V Unaligned __attribute__((aligned(1), may_alias));
  *static_cast<Unaligned*>(to) = value;
}

// Lane i of the result is lane Pick::lane(i) of a followed by b.
template <class Pick, class V, std::size_t... I> FAS_INLINE V shuffle(V a, V b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::lane(I, sizeof...(I))...});
#endif
}

template <class Pick, class V> FAS_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<LANES<Element<V>>>());
}

// Lane i of the result is lane `lanes[i] % LANES` of v, for lanes known only at run time.
template <class V> FAS_INLINE V permute(V v, decltype(V{} < V{}) lanes) {
#ifdef __clang__
  V result;
  for (int i = 0; i < LANES<Element<V>>; ++i) result[i] = v[lanes[i] % LANES<Element<V>>];
  return result;
#else
  return __builtin_shuffle(v, lanes);
#endif
}

template <int First> struct EveryOther {
  static constexpr int lane(int i, int) { return 2 * i + First; }
};
template <int Half> struct Interleaved {
  static constexpr int lane(int i, int n) { return Half * n / 2 + i / 2 + i % 2 * n; }
};
struct LowHalves {
  static constexpr int lane(int i, int n) { return i < n / 2 ? i : i + n / 2; }
};
struct OneEarlier {  // of b, continued into a
  static constexpr int lane(int i, int n) { return n - 1 + i; }
};
struct OneLater {  // of a, continued into b
  static constexpr int lane(int i, int) { return i + 1; }
};

// Adds up the lanes of each of N vectors. The sums end in consecutive lanes, from v[0] on.
template <int N, class V, int Width = LANES<Element<V>>> FAS_INLINE void sum_each(V* v) {
  if constexpr (Width > 1) {
    FAS_UNROLL
    for (int i = 0; i < N; i += 2) {
      const V a = v[i], b = i + 1 < N ? v[i + 1] : V{};
      v[i / 2] = shuffle<EveryOther<0>>(a, b) + shuffle<EveryOther<1>>(a, b);
    }
    sum_each<(N + 1) / 2, V, Width / 2>(v);
  }
}

template <class V> FAS_INLINE Element<V> sum(V v) {
  sum_each<1>(&v);
  return v[0];
}

template <class V> FAS_INLINE Element<V> largest(V v) {
  FAS_UNROLL
  for (int width = LANES<Element<V>>; width > 1; width /= 2) {
    const V a = shuffle<EveryOther<0>>(v, v), b = shuffle<EveryOther<1>>(v, v);
    v = a > b ? a : b;
  }
  return v[0];
}

template <class T, std::size_t... I> FAS_INLINE Vec<T> lane_numbers(std::index_sequence<I...>) {
  return Vec<T>{T(I)...};
}

// A mask of the lanes before `count`, which may lie outside the vector.
template <class T> FAS_INLINE auto lanes_before(i64 count) {
  return lane_numbers<T>(std::make_index_sequence<LANES<T>>()) < T(count);
}

// Coefficients from the highest power down.
template <class... Rest> FAS_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats value = splat(first);
  ((value = value * x + rest), ...);
  return value;
}

// e^x for x <= 80, within two units of rounding. Below -80 it is zero, which keeps slow subnormal
// numbers out of what follows.
struct Exp {
  FAS_INLINE Floats operator()(Floats x) const {
    constexpr float ROUNDER = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
    const Floats shifted = x * 1.44269504f + ROUNDER;
    const Floats n = shifted - ROUNDER;
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const Floats square = r * r;  // in pairs of terms, for a shorter chain of dependent instructions
    const Floats tail = (8.31252511e-3f * r + 4.18901140e-2f) * square + (1.66671145e-1f * r + 4.99992318e-1f);
    const Floats power = bits_as<Floats>(bits_as<Words>(shifted) << 23);
    return x < -80.0f ? Floats{} : (tail * square + r) * power + power;
  }

  FAS_INLINE Vec<double> operator()(Vec<double> x) const {
    for (int i = 0; i < LANES<double>; ++i) x[i] = __builtin_exp(x[i]);
    return x;
  }
};

// 2^x for x <= 0, within a unit of rounding, in three quarters of Exp's instructions. Below -115 it is zero.
struct PowerOfTwo {
  FAS_INLINE Floats operator()(Floats x) const {
    constexpr float ROUNDER = 0x1.8p23f + 127;
    const Floats shifted = x + ROUNDER, r = x - (shifted - ROUNDER);
    const Floats fraction =
        polynomial(r, 0.000153533605f, 0.0013398875f, 0.00961843692f, 0.0555033237f, 0.240226477f, 0.693147182f, 1.0f);
    return shifted < ROUNDER - 115 ? Floats{} : fraction * bits_as<Floats>(bits_as<Words>(shifted) << 23);
  }

  FAS_INLINE Vec<double> operator()(Vec<double> x) const {
    for (int i = 0; i < LANES<double>; ++i) x[i] = __builtin_exp2(x[i]);
    return x;
  }
};

// 2^x for x <= 0, within 1e-4 of its value: for results that are rounded to bf16. It stops at 2^-60.
FAS_INLINE Floats rough_power_of_two(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;
  x = x < -60.0f ? splat(-60.0f) : x;
  const Floats shifted = x + ROUNDER, r = x - (shifted - ROUNDER);
  return polynomial(r, 5.5171667e-2f, 0.24261112f, 0.69326099f, 0.99992807f) *
         bits_as<Floats>(bits_as<Words>(shifted) << 23);
}

}  // namespace fas::FAS_ISA
