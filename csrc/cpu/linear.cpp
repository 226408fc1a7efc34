// A frozen layer's product in bf16 or in 8 bits, with each tile taken to its end while it is in cache.
//
// A task is a block of rows times one panel of the weights, which stays in the second-level cache while
// the next is fetched. Only the AVX512-BF16 build has this kernel.
#include "ending.h"
#include "matmul.h"
#include "parallel.h"

#if defined(__AVX512BF16__)
namespace fas::FAS_ISA {

void quantize(const Quantize&, i64 threads);

namespace {

constexpr int L = LANES<float>, VECTORS = 4, PANEL = VECTORS * L, TILE_ROWS = 6;
constexpr i64 BLOCK_ROWS = 240, LINE = 64;

using Integers = Vec<std::int32_t>;

// Four unsigned codes in each word of a, and four signed ones in b. The intrinsic would make gcc copy
// every sum to another register and back.
FAS_INLINE Integers multiply_add(Integers sum, Words a, Words b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
using FAS_ISA::multiply_add;

// Memory that is wanted soon, and is fetched a little with each word.
struct Ahead {
  const char* next;
  i64 stride;
};

template <class Sum, int Rows>
FAS_INLINE void multiply(const u32* x, const u32* panel, i64 words, Ahead& ahead, float* tile) {
  Sum sums[Rows][VECTORS] = {};
  for (i64 k = 0; k < words; ++k, panel += PANEL, ahead.next += ahead.stride) {
    __builtin_prefetch(ahead.next, 0, 2);
    Words weights[VECTORS];
    FAS_UNROLL
    for (int j = 0; j < VECTORS; ++j) weights[j] = load(panel + j * L);
    FAS_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Words inputs = splat(read<u32>(x + i * words + k));
      FAS_UNROLL
      for (int j = 0; j < VECTORS; ++j) sums[i][j] = multiply_add(sums[i][j], inputs, weights[j]);
    }
  }
  FAS_UNROLL
  for (int i = 0; i < Rows * VECTORS; ++i)
    store(tile + i * L, __builtin_convertvector(sums[i / VECTORS][i % VECTORS], Floats));
}

FAS_INLINE void fetch(const void* matrix, i64 stride, Region r) {
  for (i64 row = r.top; matrix && row < r.top + r.rows; ++row)
    for (i64 j = 0; j < r.columns; j += LINE / sizeof(BFloat16))
      __builtin_prefetch(static_cast<const BFloat16*>(matrix) + row * stride + r.left + j);
}

template <bool Int8> void run(const Linear& l, i64 threads) {
  const i64 words = l.inputs / (Int8 ? 4 : 2), panels = ceil_div(l.outputs, PANEL);
  const i64 block = round_up(ceil_div(l.rows, ceil_div(l.rows, BLOCK_ROWS)), TILE_ROWS);
  parallel_for(ceil_div(l.rows, block) * panels, threads, [&](i64 task) {
    const i64 first = task / panels * block, last = lesser(first + block, l.rows), left = task % panels * PANEL;
    Ahead ahead{reinterpret_cast<const char*>(l.panels + (task + 1) % panels * PANEL * words),
                lesser(LINE, ceil_div(PANEL * sizeof(u32), ceil_div(last - first, TILE_ROWS)))};
    in_pieces<TILE_ROWS>(first, last, [&](i64 top, auto rows) FAS_LAMBDA {
      const Region region{top, rows(), left, lesser<i64>(PANEL, l.outputs - left)};
      fetch(l.y, l.outputs, region);
      fetch(l.slopes, l.outputs, region);
      alignas(LINE) float tile[rows() * PANEL];
      multiply<std::conditional_t<Int8, Integers, Floats>, rows()>(static_cast<const u32*>(l.x) + top * words,
                                                                   l.panels + left * words, words, ahead, tile);
      end_region<BFloat16, Int8>(l, region, tile, PANEL);
    });
  });
}

}  // namespace

void linear(const Linear& l, i64 threads) {
  if (!l.weight_scales) return run<false>(l, threads);
  const Buffer<std::uint8_t> codes(l.rows * l.inputs);
  const Buffer<Range> ranges(l.rows);
  quantize({l.x, codes.data(), ranges.data(), l.rows, l.inputs, l.dtype}, threads);
  Linear coded = l;
  coded.x = codes.data();
  coded.ranges = ranges.data();
  run<true>(coded, threads);
}

}  // namespace fas::FAS_ISA
#endif
