// Views of channels-last maps, and vectors that hold a pixel from each of several rows.
#pragma once

#include "storage.h"

namespace fas::FAS_ISA {

// Rows [first, last) of `count` maps.
struct Band {
  i64 count, first, last;

  i64 rows() const { return last - first; }
  bool has(i64 map, i64 row) const { return map < count && first <= row && row < last; }
};

// A band in memory. Its maps follow one another.
template <class T> struct Maps : Band {
  T* data;
  i64 stride;  // of the rows

  T* row(i64 map, i64 row) const { return data + (map * rows() + row - first) * stride; }
  operator Maps<const T>() const { return {*this, data, stride}; }
};

// Memory that a later pass needs, fetched a little at a time while the arithmetic keeps the processor busy.
struct Upcoming {
  const char *next, *end;

  FAS_INLINE void fetch(int bytes) {
    if (next >= end) return;
    FAS_UNROLL
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(next + line, 0, 2);
    next += bytes;
  }
};

// With few channels, one pixel would leave most of a vector empty. A vector then holds G channels of
// P pixels, as [channel, pixel], so that repeating P neighbouring values gives each pixel its own factor.
template <class T, int G> struct Pixels {
  static constexpr int P = LANES<T> / G;
  using V = Vec<T>;
  using Part = typename VectorOf<T, G * sizeof(T)>::type;

  template <int Rows> struct Transposed {
    static constexpr int lane(int i, int n) { return i % Rows * (n / Rows) + i / Rows; }
  };

  // G channels at `offset` in each of P rows.
  static FAS_INLINE V gather(const T* const* rows, i64 offset) {
    if constexpr (P == 1) {
      return load(rows[0] + offset);
    } else {
      const auto part = [&](int p) FAS_LAMBDA { return read<Part>(rows[p] + offset); };
      V parts;
      if constexpr (P == 2) parts = joined(part(0), part(1));
      if constexpr (P == 4) parts = joined(joined(part(0), part(1)), joined(part(2), part(3)));
      return shuffle<Transposed<P>>(parts, parts);
    }
  }

  static FAS_INLINE void scatter(T* const* rows, i64 offset, V pixels) {
    const V parts = shuffle<Transposed<G>>(pixels, pixels);
    FAS_UNROLL
    for (int p = 0; p < P; ++p) write(rows[p] + offset, read<Part>(reinterpret_cast<const T*>(&parts) + p * G));
  }

  // One channel of the P pixels, in every channel's place.
  static FAS_INLINE V repeated(const T* channel) {
    if constexpr (P == 1) return splat(*channel);
    if constexpr (P == 2) return bits_as<V>(splat(read<double>(channel)));
#if defined(__AVX512F__)
    if constexpr (P == 4) return _mm512_broadcast_f32x4(_mm_loadu_ps(channel));
#endif
  }

 private:
#if defined(__AVX2__)
  static FAS_INLINE __m256 joined(__m128 low, __m128 high) { return _mm256_set_m128(high, low); }
#endif
#if defined(__AVX512F__)
  static FAS_INLINE __m512 joined(__m256 low, __m256 high) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(low), high, 1);
  }
#endif
};

// Calls body with the G that suits `channels`, as a constant.
template <class T, class Body> FAS_INLINE void with_channels_per_vector(i64 channels, Body body) {
  if constexpr (LANES<T> >= 8 && sizeof(T) == 4) {
    if (channels <= 4) return body(std::integral_constant<int, 4>());
    if (channels <= 8) return body(std::integral_constant<int, 8>());
  }
  body(std::integral_constant<int, LANES<T>>());
}

}  // namespace fas::FAS_ISA
