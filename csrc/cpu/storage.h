// Loads and stores between the types that tensors are stored in and the types that kernels compute in.
#pragma once

#include "simd.h"

namespace fas::FAS_ISA {

enum class BFloat16 : u16 {};
enum class Float16 : u16 {};

using Halves = VectorOf<u16, VECTOR_BYTES / 2>::type;

FAS_INLINE Words widen(Halves h) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(h)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(h)));
#else
  return __builtin_convertvector(h, Words);
#endif
}

FAS_INLINE Halves narrow(Words w) {
#if defined(__AVX512F__)
  return Halves(_mm512_cvtepi32_epi16(__m512i(w)));
#else
  return __builtin_convertvector(w, Halves);
#endif
}

// Two vectors as bf16, two values to a word: a's and then b's, or a lane of each in every word.
Words in_order(Floats a, Floats b);
Words in_pairs(Floats a, Floats b);

#if defined(__AVX512BF16__)
FAS_INLINE Words in_order(Floats a, Floats b) { return bits_as<Words>(_mm512_cvtne2ps_pbh(b, a)); }

struct HalvesInterleaved {
  static constexpr int lane(int i, int n) { return i / 2 + i % 2 * n / 2; }
};

FAS_INLINE Words in_pairs(Floats a, Floats b) {
  const auto values = bits_as<Vec<u16>>(in_order(a, b));
  return bits_as<Words>(shuffle<HalvesInterleaved>(values, values));
}
#endif

template <class T> FAS_INLINE Vec<T> load(const T* from) { return read<Vec<T>>(from); }
template <class T> FAS_INLINE void store(T* to, Vec<T> v) { write(to, v); }

FAS_INLINE Floats load(const BFloat16* from) { return bits_as<Floats>(widen(read<Halves>(from)) << 16); }

FAS_INLINE void store(BFloat16* to, Floats v) {
#if defined(__AVX512BF16__)
  write(to, bits_as<Halves>(_mm512_cvtneps_pbh(v)));
#else
  const Words bits = bits_as<Words>(v);
  const Words nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  write(to, narrow(v == v ? nearest_even : Words{} + 0x7fc0));
#endif
}

FAS_INLINE Floats load(const Float16* from) {
  const Words bits = widen(read<Halves>(from)), size = bits & 0x7fff;
  const Words rebased = (size << 13) + (112u << 23);
  const Words subnormal = bits_as<Words>(bits_as<Floats>(size | 0x3f000000) - 0.5f);
  const Words value = size < 0x400 ? subnormal : size < 0x7c00 ? rebased : rebased | 0x7f800000;
  return bits_as<Floats>(value | (bits & 0x8000) << 16);
}

FAS_INLINE void store(Float16* to, Floats v) {
  const Words bits = bits_as<Words>(v), size = bits & 0x7fffffff;
  const Words normal = (size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const Words subnormal = bits_as<Words>(bits_as<Floats>(size) + 0.5f) & 0x7ff;  // the addition rounds
  const Words special = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words value = size < (113u << 23) ? subnormal : size < (143u << 23) ? normal : special;
  write(to, narrow(value | ((bits >> 16) & 0x8000)));
}

template <class S> using Computed = std::conditional_t<sizeof(S) == 2 && !std::is_integral_v<S>, float, S>;

// Copies less than a vector, and touches no byte past it.
FAS_INLINE void copy_short(void* to, const void* from, i64 bytes) {
#if defined(__AVX512F__)
  const __mmask64 mask = (1ull << bytes) - 1;
  _mm512_mask_storeu_epi8(to, mask, _mm512_maskz_loadu_epi8(mask, from));
#else
  std::memcpy(to, from, bytes);
#endif
}

// The first `count` lanes, and zeros after them.
template <class S> FAS_INLINE auto load(const S* from, i64 count) {
  if (__builtin_expect(count >= LANES<Computed<S>>, 1)) return load(from);
  S part[VECTOR_BYTES / sizeof(S)] = {};
#if defined(__AVX512F__)
  write(part, _mm512_maskz_loadu_epi8((1ull << count * sizeof(S)) - 1, from));
#else
  copy_short(part, from, count * sizeof(S));
#endif
  return load(+part);
}

template <class S> FAS_INLINE void store(S* to, Vec<Computed<S>> v, i64 count) {
  if (__builtin_expect(count >= LANES<Computed<S>>, 1)) return store(to, v);
  S part[VECTOR_BYTES / sizeof(S)];
  store(+part, v);
  copy_short(to, part, count * sizeof(S));
}

// Calls body(i, lanes left) for each vector of `count` values. Whole vectors get a constant, so that
// their loads and stores compile without a test.
template <class T, class Body> FAS_INLINE void for_vectors(i64 count, Body body) {
  i64 i = 0;
  for (; i + LANES<T> <= count; i += LANES<T>) body(i, i64(LANES<T>));
  if (i < count) body(i, count - i);
}

template <class To, class From> FAS_INLINE void convert(To* to, const From* from, i64 count) {
  for_vectors<Computed<To>>(count, [&](i64 i, i64 n) FAS_LAMBDA { store(to + i, load(from + i, n), n); });
}

// Calls body with a null pointer to the type that `dtype` names, of those that are computed in T.
template <class T, class Body> FAS_INLINE void with_storage(DType dtype, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::bf16) return body(static_cast<BFloat16*>(nullptr));
    if (dtype == DType::f16) return body(static_cast<Float16*>(nullptr));
  }
  body(static_cast<T*>(nullptr));
}

template <class Body> FAS_INLINE void with_any_storage(DType dtype, Body body) {
  dtype == DType::f64 ? with_storage<double>(dtype, body) : with_storage<float>(dtype, body);
}

// `rows` rows of `count` values, each row `stride` after the one before.
template <class To, class From>
FAS_INLINE void convert_rows(To* to, i64 to_stride, const From* from, i64 from_stride, i64 rows, i64 count) {
  if (to_stride == count && from_stride == count) return convert(to, from, rows * count);
  for (i64 i = 0; i < rows; ++i) convert(to + i * to_stride, from + i * from_stride, count);
}

// Rows of a tensor whose type is known only at run time.
template <class T> struct Stored {
  const void* data;
  DType dtype;
  i64 stride;

  FAS_INLINE void get(i64 offset, T* to, i64 to_stride, i64 rows, i64 count) const {
    with_storage<T>(dtype, [&](auto* type) FAS_LAMBDA {
      convert_rows(to, to_stride, decltype(type)(data) + offset, stride, rows, count);
    });
  }
  FAS_INLINE void put(i64 offset, const T* from, i64 from_stride, i64 rows, i64 count) const {
    with_storage<T>(dtype, [&](auto* type) FAS_LAMBDA {
      convert_rows(decltype(type)(data) + offset, stride, from, from_stride, rows, count);
    });
  }
};

// Zeros `count` values, and up to a vector more.
template <class T> FAS_INLINE void clear(T* to, i64 count) {
  for (i64 i = 0; i < count; i += LANES<T>) {
    store(to + i, Vec<T>{});
    asm("");  // or the compiler calls memset, which is slow for a few vectors
  }
}

}  // namespace fas::FAS_ISA
