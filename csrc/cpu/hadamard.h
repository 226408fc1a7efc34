// The rotation that both sides of an 8-bit product take along the summed axis. It leaves the product as it is.
//
// A few channels of a ViT's tokens, and of their gradients, are far larger than the rest and would leave those
// hardly any levels. A Hadamard matrix spreads each channel evenly over its block.
#pragma once

#include "../common/block.h"
#include "storage.h"

namespace fas::FAS_ISA {

constexpr int LARGEST_BLOCK = 256;
constexpr int FETCH_AHEAD = 4096;  // bytes: the processor's own fetching stops at each page

// The rotation multiplies a dot product by this. `padded` is a multiple of CODE_GROUP.
constexpr int hadamard_block(i64 padded) { return padded % 256 == 0 ? 256 : padded % 128 == 0 ? 128 : 64; }

// Without random signs, a mean that the channels share would pile up in each block's first value.
struct Signs {
  alignas(64) float values[LARGEST_BLOCK] = {};
  constexpr Signs() {
    u32 state = 1;
    for (float& value : values) {
      state = state * 1664525 + 1013904223;
      value = state >> 31 ? -1 : 1;
    }
  }
};
constexpr Signs SIGNS;

template <int Apart> struct Partner {
  static constexpr int lane(int i, int) { return i ^ Apart; }
};
template <int Apart> struct FirstOfPair {  // takes the first vector's lane there, and else the second's
  static constexpr int lane(int i, int n) { return i & Apart ? i + n : i; }
};

// Replaces each two values that lie Apart apart by their sum and difference, and goes on to twice the distance.
template <int Apart, int Vectors> FAS_INLINE void butterflies(Floats (&v)[Vectors]) {
  constexpr int VECTORS_APART = Apart / LANES<float>;
  FAS_UNROLL
  for (int i = 0; i < Vectors; ++i) {
    if constexpr (VECTORS_APART == 0) {
      const Floats sign = shuffle<FirstOfPair<Apart>>(splat(1.0f), splat(-1.0f));
      v[i] = v[i] * sign + shuffle<Partner<Apart>>(v[i], v[i]);
    } else if (!(i & VECTORS_APART)) {
      const Floats a = v[i], b = v[i + VECTORS_APART];
      v[i] = a + b;
      v[i + VECTORS_APART] = a - b;
    }
  }
  if constexpr (2 * VECTORS_APART < Vectors) butterflies<2 * Apart>(v);
}

struct Extremes {
  float low, high;  // zero lies between them; NaN if any value is not finite
};

template <int Block, class S> FAS_INLINE Extremes rotate_blocks(const S* row, i64 count, float* rotated) {
  constexpr int VECTORS = Block / LANES<float>;
  Floats low{}, high{}, poison{};
  for (i64 start = 0; start < count; start += Block) {
    const S* from = row + start;
    S padded[Block];
    if (start + Block > count) {
      std::memset(padded, 0, sizeof padded);
      std::memcpy(padded, from, (count - start) * sizeof(S));
      from = padded;
    }
    for (int byte = 0; byte < int(Block * sizeof(S)); byte += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(row + start) + FETCH_AHEAD + byte);
    Floats v[VECTORS];
    FAS_UNROLL
    for (int i = 0; i < VECTORS; ++i) v[i] = load(from + i * LANES<float>) * load(SIGNS.values + i * LANES<float>);
    butterflies<1>(v);
    poison += v[0] * 0.0f;  // every value of the block has reached it
    FAS_UNROLL
    for (int i = 0; i < VECTORS; i += 2) {
      store(rotated + start + i * LANES<float>, v[i]);
      store(rotated + start + (i + 1) * LANES<float>, v[i + 1]);
      const Floats lower = v[i] < v[i + 1] ? v[i] : v[i + 1], higher = v[i] > v[i + 1] ? v[i] : v[i + 1];
      low = lower < low ? lower : low;
      high = higher > high ? higher : high;
    }
  }
  return {poison[0] - largest(-low), poison[0] + largest(high)};
}

// Rotates `count` values, and zeros after them up to a multiple of CODE_GROUP.
template <class S> __attribute__((noinline)) Extremes rotate(const S* row, i64 count, float* rotated) {
  switch (hadamard_block(round_up(count, CODE_GROUP))) {
    case 256:
      return rotate_blocks<256>(row, count, rotated);
    case 128:
      return rotate_blocks<128>(row, count, rotated);
    default:
      return rotate_blocks<64>(row, count, rotated);
  }
}

}  // namespace fas::FAS_ISA
