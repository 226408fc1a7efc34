// Rotates tokens and weights, and rounds them to 8 bits.
//
// A word of codes takes one lane of four vectors in turn. That order depends on the instruction set, and
// does not matter, as both sides of a product have it.
#include "hadamard.h"
#include "panels.h"
#include "parallel.h"

namespace fas::FAS_ISA {
namespace {

constexpr float LEAST_SCALE = 1e-30f;
constexpr int STEP = 4 * LANES<float>;  // values for a vector of words

// Whole numbers from 0 to 255 are the low bits of these floats.
constexpr float ROUNDER = 0x1p23f;

template <class Rounded> FAS_INLINE Words four_codes(Rounded rounded) {
  const auto bits = [&](int i) FAS_LAMBDA { return bits_as<Words>(rounded(i * LANES<float>)); };
  return (bits(0) & 255) | bits(1) << 8 | bits(2) << 16 | bits(3) << 24;
}

FAS_INLINE Range encode_token(const float* values, i64 count, Extremes extremes, std::uint8_t* codes) {
  const Range range{(extremes.high - extremes.low) / 255 + LEAST_SCALE, extremes.low};
  const float inverse = 1 / range.scale;
  for (i64 k = 0; k < count; k += STEP) {
    const auto rounded = [&](int i) FAS_LAMBDA { return (load(values + k + i) - range.offset) * inverse + ROUNDER; };
    write(codes + k, four_codes(rounded));
  }
  return range;
}

// The largest size of a sum of two neighbours in a word.
FAS_INLINE float largest_pair(const float* values, i64 count) {
  Floats most{};
  for (i64 k = 0; k < count; k += 2 * LANES<float>) {
    const Floats pair = load(values + k) + load(values + k + LANES<float>), size = pair < 0 ? -pair : pair;
    most = size > most ? size : most;
  }
  return largest(most);
}

// Returns the sum of the codes, which are signed.
FAS_INLINE float encode_weights(const float* values, i64 count, float scale, u32* words) {
  constexpr float ZERO = ROUNDER + 128;
  const float inverse = 1 / scale;
  Floats total{};
  for (i64 k = 0; k < count; k += STEP) {
    const auto rounded = [&](int i) FAS_LAMBDA {
      const Floats code = load(values + k + i) * inverse + ZERO;
      total += code - ZERO;
      return code;
    };
    store(words + k / 4, four_codes(rounded) ^ 0x80808080);
  }
  return sum(total);
}

}  // namespace

void quantize(const Quantize& q, i64 threads) {
  constexpr i64 TOGETHER = 4;  // rows, so that one's reductions overlap the next one's work
  const i64 padded = round_up(q.columns, CODE_GROUP), task_rows = round_up(ceil_div(8192, padded), TOGETHER);
  const auto make_room = [&](Arena& arena) { return arena.take<float>(TOGETHER * padded); };
  with_storage<float>(q.dtype, [&](auto* type) {
    const auto* values = decltype(type)(q.values);
    parallel_for(ceil_div(q.rows, task_rows), threads, make_room, [&](i64 task, float* rotated) {
      const i64 last = lesser((task + 1) * task_rows, q.rows);
      for (i64 top = task * task_rows; top < last; top += TOGETHER) {
        const i64 rows = lesser(TOGETHER, last - top);
        Extremes extremes[TOGETHER];
        for (i64 i = 0; i < rows; ++i)
          extremes[i] = rotate(values + (top + i) * q.columns, q.columns, rotated + i * padded);
        for (i64 i = 0; i < rows; ++i)
          q.ranges[top + i] = encode_token(rotated + i * padded, padded, extremes[i], q.codes + (top + i) * padded);
      }
    });
  });
}

void quantize_weight(const QuantizeWeight& q, i64 threads) {
  const i64 padded = round_up(q.inputs, CODE_GROUP), words = padded / 4;
  struct Room {
    float* rotated;
    u32* codes;
  };
  const auto make_room = [&](Arena& arena) { return Room{arena.take<float>(padded), arena.take<u32>(PANEL * words)}; };
  with_storage<float>(q.dtype, [&](auto* type) {
    parallel_for(ceil_div(q.outputs, PANEL), threads, make_room, [&](i64 panel, Room room) {
      const i64 first = panel * PANEL, outputs = lesser<i64>(PANEL, q.outputs - first);
      for (i64 i = 0; i < outputs; ++i) {
        const Extremes extremes = rotate(decltype(type)(q.weight) + (first + i) * q.inputs, q.inputs, room.rotated);
        float most = greater(extremes.high, -extremes.low);
        if (q.in_pairs) most = greater(most, largest_pair(room.rotated, padded));
        const float scale = most / 127 + LEAST_SCALE;
        const float total = encode_weights(room.rotated, padded, scale, room.codes + i * words);
        q.scales[first + i] = scale / hadamard_block(padded);
        q.sums[first + i] = total * q.scales[first + i];
      }
      pack_rows(room.codes, words, outputs, words, q.codes + first * words);
    });
  });
}

}  // namespace fas::FAS_ISA
