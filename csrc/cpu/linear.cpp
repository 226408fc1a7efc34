// A frozen layer's product, with each tile taken to its end while it is in cache.
//
// A task is a block of rows times one panel of the weights, which stays in the second-level cache while
// the next is fetched. Two builds have this kernel: AVX512-BF16, for bf16 and 8 bits, and AVX2, for fp32.
#include "ending.h"
#include "matmul.h"
#include "parallel.h"

#if defined(__AVX512BF16__) || (defined(__AVX2__) && !defined(__AVX512F__))
namespace fas::FAS_ISA {

void quantize(const Quantize&, i64 threads);

namespace {

constexpr int L = LANES<float>, STRIP = PANEL_VECTORS * L, PANEL = 64, TILE_ROWS = 6;
constexpr i64 BLOCK_ROWS = 240, LINE = 64, TASKS_A_THREAD = 4;
constexpr i64 FP32_DEPTH = 256;  // a whole fp32 panel would outgrow the cache, and its long sums would round more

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

// tile (+)= Rows rows of x, which lie `stride` apart, times a strip of a panel.
template <class Sum, int Rows, class Word>
FAS_INLINE void multiply(const Word* x, i64 stride, const Word* strip, i64 depth, Ahead& ahead, float* tile, bool add) {
  Sum sums[Rows][PANEL_VECTORS] = {};
  for (i64 k = 0; k < depth; ++k, strip += PANEL, ahead.next += ahead.stride) {
    __builtin_prefetch(ahead.next, 0, 2);
    Vec<Word> weights[PANEL_VECTORS];
    FAS_UNROLL
    for (int j = 0; j < PANEL_VECTORS; ++j) weights[j] = load(strip + j * L);
    FAS_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec<Word> inputs = splat(read<Word>(x + i * stride + k));
      FAS_UNROLL
      for (int j = 0; j < PANEL_VECTORS; ++j) sums[i][j] = multiply_add(sums[i][j], inputs, weights[j]);
    }
  }
  FAS_UNROLL
  for (int n = 0; n < Rows * PANEL_VECTORS; ++n) {
    const int i = n / PANEL_VECTORS, j = n % PANEL_VECTORS;
    float* to = tile + i * PANEL + j * L;
    const Floats sum = __builtin_convertvector(sums[i][j], Floats);
    store(to, add ? load(to) + sum : sum);
  }
}

template <class S> FAS_INLINE void fetch(const void* matrix, i64 stride, Region r) {
  for (i64 row = r.top; matrix && row < r.top + r.rows; ++row)
    for (i64 j = 0; j < r.columns; j += LINE / sizeof(S))
      __builtin_prefetch(static_cast<const S*>(matrix) + row * stride + r.left + j);
}

// S is y's type, and x's unless that holds codes.
template <class S, bool Int8> void run(const Linear& l, i64 threads) {
  constexpr bool FP32 = std::is_same_v<S, float>;
  using Word = std::conditional_t<FP32, float, u32>;
  using Sum = std::conditional_t<Int8, Integers, Floats>;
  const Word *x = static_cast<const Word*>(l.x), *weights = reinterpret_cast<const Word*>(l.panels);
  const i64 words = l.inputs / (Int8 ? 4 : sizeof(Word) / sizeof(S)), panels = ceil_div(l.outputs, PANEL);
  // A narrow layer has too few panels to share out evenly, so its rows are split further.
  const i64 blocks = greater(ceil_div(l.rows, BLOCK_ROWS), ceil_div(TASKS_A_THREAD * threads, panels));
  const i64 block = round_up(ceil_div(l.rows, blocks), TILE_ROWS);
  parallel_for(ceil_div(l.rows, block) * panels, threads, [&](i64 task) {
    const i64 first = task / panels * block, last = lesser(first + block, l.rows), left = task % panels * PANEL;
    alignas(LINE) float tiles[(FP32 ? BLOCK_ROWS : TILE_ROWS) * PANEL];
    for (i64 start = 0, depth; start < words; start += depth) {
      depth = FP32 ? lesser(FP32_DEPTH, words - start) : words;
      const i64 place = left * words + start * PANEL;
      Ahead ahead{reinterpret_cast<const char*>(weights + (place + depth * PANEL) % (panels * PANEL * words)),
                  lesser(LINE, ceil_div(STRIP * sizeof(Word), ceil_div(last - first, TILE_ROWS)))};
      in_pieces<TILE_ROWS>(first, last, [&](i64 top, auto rows) FAS_LAMBDA {
        const Region region{top, rows(), left, lesser<i64>(PANEL, l.outputs - left)};
        const bool ends = !FP32 || start + depth == words;
        float* tile = FP32 ? tiles + (top - first) * PANEL : tiles;
        if (ends) fetch<S>(l.y, l.outputs, region), fetch<S>(l.slopes, l.outputs, region);
        for (int j = 0; j < PANEL; j += STRIP)
          multiply<Sum, rows()>(x + top * words + start, words, weights + place + j, depth, ahead, tile + j,
                                FP32 && start);
        if (ends) end_region<S, Int8>(l, region, tile, PANEL);
      });
    }
  });
}

}  // namespace

void linear(const Linear& l, i64 threads) {
#if defined(__AVX512BF16__)
  if (!l.weight_scales) return run<BFloat16, false>(l, threads);
  const Buffer<std::uint8_t> codes(l.rows * l.inputs);
  const Buffer<Range> ranges(l.rows);
  quantize({l.x, codes.data(), ranges.data(), l.rows, l.inputs, l.dtype}, threads);
  Linear coded = l;
  coded.x = codes.data();
  coded.ranges = ranges.data();
  run<BFloat16, true>(coded, threads);
#else
  run<float, false>(l, threads);
#endif
}

}  // namespace fas::FAS_ISA
#endif
