// Lays part of a weight matrix out for `product_tile`, in a thread's own memory, just before it is used.
// That costs a few percent of the product, and so no packed copy is kept that could go stale.
#pragma once

#include "../common/block.h"
#include "storage.h"

namespace fas::FAS_ISA {

// A panel is [words, PANEL]: for each of PANEL outputs, words that hold as many of its weights as fit.
constexpr int PANEL = 64;
constexpr int WORD_LANES = LANES<u32>;

// Shuffles within each four lanes, and of whole fours, are the cheapest kinds.
template <int Half> struct InterleavedInFours {
  static constexpr int lane(int i, int n) { return i / 4 * 4 + Half * 2 + i % 4 / 2 + i % 2 * n; }
};
template <int First> struct EveryOtherFour {
  static constexpr int lane(int i, int) { return (i / 4 * 2 + First) * 4 + i % 4; }
};

// Replaces each two vectors that lie Apart apart by two shuffles of them.
template <int Apart, class First, class Second> FAS_INLINE void exchange(Words (&v)[WORD_LANES]) {
  FAS_UNROLL
  for (int i = 0; i < WORD_LANES; ++i) {
    if (i & Apart) continue;
    const Words a = v[i], b = v[i + Apart];
    v[i] = shuffle<First>(a, b);
    v[i + Apart] = shuffle<Second>(a, b);
  }
}

FAS_INLINE void transpose_square(Words (&v)[WORD_LANES]) {
  exchange<2, InterleavedInFours<0>, InterleavedInFours<1>>(v);
  exchange<1, InterleavedInFours<0>, InterleavedInFours<1>>(v);
  if constexpr (WORD_LANES > 4) exchange<4, EveryOtherFour<0>, EveryOtherFour<1>>(v);
  if constexpr (WORD_LANES > 8) exchange<8, EveryOtherFour<0>, EveryOtherFour<1>>(v);
}

// From `outputs` rows of `depth` words, `stride` apart. The panel has room for whole vectors of words.
__attribute__((noinline)) inline void pack_rows(const u32* weight, i64 stride, i64 outputs, i64 depth, u32* panel) {
  for (i64 first = 0; first < PANEL; first += WORD_LANES) {
    for (i64 k = 0; k < depth; k += WORD_LANES) {
      const u32* from = weight + first * stride + k;
      Words v[WORD_LANES];
      if (first + WORD_LANES <= outputs && k + WORD_LANES <= depth) {
        FAS_UNROLL
        for (int i = 0; i < WORD_LANES; ++i) v[i] = load(from + i * stride);
      } else {
        FAS_UNROLL
        for (int i = 0; i < WORD_LANES; ++i) v[i] = first + i < outputs ? load(from + i * stride, depth - k) : Words{};
      }
      transpose_square(v);
      FAS_UNROLL
      for (int i = 0; i < WORD_LANES; ++i) store(panel + (k + i) * PANEL + first, v[i]);
    }
  }
}

// From a matrix that has a row for each input, as the backward pass sees the weight. Bits is u32 or u16.
template <class Bits>
__attribute__((noinline)) void pack_columns(const Bits* weight, i64 stride, i64 outputs, i64 depth, u32* panel) {
  constexpr int PER_WORD = sizeof(u32) / sizeof(Bits);
  for (i64 k = 0; k < depth; ++k, weight += PER_WORD * stride, panel += PANEL) {
    FAS_UNROLL
    for (int j = 0; j < PANEL; j += LANES<Bits>) {
      const auto row = [&](int i) FAS_LAMBDA {
        return j < outputs ? load(weight + i * stride + j, outputs - j) : Vec<Bits>{};
      };
      if constexpr (PER_WORD == 1) {
        write(panel + j, row(0));
      } else {
        write(panel + j, shuffle<Interleaved<0>>(row(0), row(1)));
        write(panel + j + WORD_LANES, shuffle<Interleaved<1>>(row(0), row(1)));
      }
    }
  }
}

}  // namespace fas::FAS_ISA
