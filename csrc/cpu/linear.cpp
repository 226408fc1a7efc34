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

constexpr int STRIP = PANEL_VECTORS * LANES<float>, PANEL = 64, TILE_ROWS = 6;
constexpr i64 BLOCK_ROWS = 240, LINE = 64, TASKS_A_THREAD = 4;
constexpr i64 FP32_DEPTH = 256;  // a whole fp32 panel would outgrow the cache, and its long sums would round more

template <class S> FAS_INLINE void fetch(const void* matrix, i64 stride, Region r) {
  for (i64 row = r.top; matrix && row < r.top + r.rows; ++row)
    for (i64 j = 0; j < r.columns; j += LINE / sizeof(S))
      __builtin_prefetch(static_cast<const S*>(matrix) + row * stride + r.left + j);
}

// S is y's type, and x's unless that holds codes.
template <class S, bool Int8> void run(const Linear& l, i64 threads) {
  constexpr bool FP32 = std::is_same_v<S, float>;
  using Word = std::conditional_t<FP32, float, u32>;
  using Sum = std::conditional_t<Int8, std::int32_t, float>;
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
      // The weights that come next are fetched a little with each word.
      const char* ahead = reinterpret_cast<const char*>(weights + (place + depth * PANEL) % (panels * PANEL * words));
      const i64 pace = lesser(LINE, ceil_div(STRIP * sizeof(Word), ceil_div(last - first, TILE_ROWS)));
      in_pieces<TILE_ROWS>(first, last, [&](i64 top, auto rows) FAS_LAMBDA {
        const Region region{top, rows(), left, lesser<i64>(PANEL, l.outputs - left)};
        const bool ends = !FP32 || start + depth == words;
        float* tile = FP32 ? tiles + (top - first) * PANEL : tiles;
        if (ends) fetch<S>(l.y, l.outputs, region), fetch<S>(l.slopes, l.outputs, region);
        for (int j = 0; j < PANEL; j += STRIP) {
          const auto strip_row = [&](i64 k) FAS_LAMBDA {
            __builtin_prefetch(ahead, 0, 2);
            ahead += pace;
            return weights + place + k * PANEL + j;
          };
          product_tile<rows(), PANEL_VECTORS, Sum>(depth, Strided<Word>{x + top * words + start, words, 1}, strip_row,
                                                   tile + j, PANEL, FP32 && start);
        }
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
