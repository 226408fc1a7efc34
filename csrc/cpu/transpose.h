// Transposes between LANES rows and one vector for each column, half a vector of columns at a time.
#pragma once

#include "storage.h"

namespace fas::FAS_ISA {

// Column c of `rows` becomes the vector at to + c * to_stride. Reads up to a vector past each row.
template <class T> FAS_INLINE void rows_to_vectors(const T* rows, i64 stride, i64 columns, T* to, i64 to_stride) {
  constexpr int G = LANES<T> / 2;
  for (i64 c = 0; c < columns; c += G) {
    Vec<T> v[G], next[G];
    FAS_UNROLL
    for (int i = 0; i < G; ++i) {
      const T* pair = rows + 2 * i * stride + c;
      v[i] = stride == G ? load(pair) : shuffle<LowHalves>(load(pair), load(pair + stride));
    }
    FAS_UNROLL
    for (int round = 1; round < G; round *= 2) {
      FAS_UNROLL
      for (int i = 0; i < G / 2; ++i) {
        next[i] = shuffle<EveryOther<0>>(v[2 * i], v[2 * i + 1]);
        next[i + G / 2] = shuffle<EveryOther<1>>(v[2 * i], v[2 * i + 1]);
      }
      FAS_UNROLL
      for (int i = 0; i < G; ++i) v[i] = next[i];
    }
    FAS_UNROLL
    for (int i = 0; i < G; ++i)
      if (c + i < columns) store(to + (c + i) * to_stride, v[i]);
  }
}

// The inverse, into dense rows. Writes up to half a vector past the last row.
template <class T> FAS_INLINE void vectors_to_rows(const T* from, i64 from_stride, i64 columns, T* rows) {
  constexpr int G = LANES<T> / 2;
  // Last columns first: where they are fewer than G, they spill into the start of the next row.
  for (i64 c = (columns - 1) / G * G; c >= 0; c -= G) {
    Vec<T> v[G], next[G];
    FAS_UNROLL
    for (int i = 0; i < G; ++i) v[i] = c + i < columns ? load(from + (c + i) * from_stride) : Vec<T>{};
    FAS_UNROLL
    for (int round = 1; round < G; round *= 2) {
      FAS_UNROLL
      for (int i = 0; i < G / 2; ++i) {
        next[2 * i] = shuffle<Interleaved<0>>(v[i], v[i + G / 2]);
        next[2 * i + 1] = shuffle<Interleaved<1>>(v[i], v[i + G / 2]);
      }
      FAS_UNROLL
      for (int i = 0; i < G; ++i) v[i] = next[i];
    }
    FAS_UNROLL
    for (int i = 0; i < G; ++i) {
      T* pair = rows + 2 * i * columns + c;
      if (columns == G) {
        store(pair, v[i]);
      } else {
        const Vec<T> both = v[i];
        std::memcpy(pair, &both, VECTOR_BYTES / 2);
        std::memcpy(pair + columns, reinterpret_cast<const T*>(&both) + G, VECTOR_BYTES / 2);
      }
    }
  }
}

}  // namespace fas::FAS_ISA
