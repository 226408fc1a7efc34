// Loops of nothing but a product's instruction, which bench/peak.py times.
#include "../common/block.h"
#include "multiply.h"
#include "parallel.h"

namespace fas::FAS_ISA {
namespace {

constexpr int SUMS = REGISTERS * 3 / 4;  // as many as a tile has

template <class V> FAS_INLINE void hide(V& v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(v));
#else
  asm volatile("" : "+m"(v));
#endif
}

// Returns the operations done: a multiplication and an addition for each of `per_lane` values in a lane.
template <class Multiply, class Sums, class V> double repeat(i64 rounds, i64 threads, V a, int per_lane) {
  parallel_for(threads, threads, [=](i64) {
    Sums sums[SUMS] = {};
    V b = a;
    for (i64 round = 0; round < rounds; ++round) {
      FAS_UNROLL
      for (int i = 0; i < SUMS; ++i) {
        hide(b);
        sums[i] = Multiply::add(sums[i], a, b);
      }
    }
    FAS_UNROLL
    for (int i = 0; i < SUMS; ++i) hide(sums[i]);
  });
  return 2.0 * per_lane * LANES<float> * SUMS * rounds * threads;
}

}  // namespace

double multiply_only(Instruction instruction, i64 rounds, i64 threads) {
  [[maybe_unused]] const Words words = splat<u32>(0x3c233d17);
  switch (instruction) {
    case Instruction::fp32:
      return repeat<OfFloats, Floats>(rounds, threads, splat(0.01f), 1);
#if defined(__AVX512BF16__)
    case Instruction::bf16:
      return repeat<OfFloats, Floats>(rounds, threads, words, 2);
#endif
#if defined(__AVX2__)
    case Instruction::four_codes:
      return repeat<OfFourCodes, Integers>(rounds, threads, words, 4);
    case Instruction::code_pairs:
      return repeat<OfCodePairs, Integers>(rounds, threads, words, 4);
#endif
    default:
      return 0;
  }
}

}  // namespace fas::FAS_ISA
