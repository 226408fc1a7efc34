// A frozen layer's product, with each tile taken through its epilogue while it is in cache.
//
// A task is a block of rows times one panel of the weights, which stays in the second-level cache while
// the next is fetched. Every build from AVX2 on has it for fp32 and 8 bits, and AVX512-BF16 for bf16 too.
#include "epilogue.h"
#include "matmul.h"
#include "panels.h"
#include "parallel.h"

#if defined(__AVX2__)
namespace fas::FAS_ISA {

void quantize(const Quantize&, i64 threads);

namespace {

constexpr int STRIP = PANEL_VECTORS * LANES<float>;
constexpr i64 BLOCK_ROWS = 240, BF16_BLOCK_ROWS = 600;  // more rows share the cost of packing a panel
constexpr i64 LINE = 64, TASKS_A_THREAD = 3;
constexpr i64 FP32_DEPTH = 256;  // a whole fp32 panel would outgrow the cache, and its long sums would round more

enum class Source { rows, columns, codes };  // of the weights

// Where the weights of a panel lie, from word `start` on. S is their type.
template <class S, Source From> struct Weights {
  static constexpr bool FP32 = std::is_same_v<S, float>;
  static constexpr i64 PER_WORD = sizeof(u32) / sizeof(S);
  const Linear& l;
  const i64 words = l.inputs / PER_WORD;

  const char* address(i64 left, i64 start) const {
    const char* weight = static_cast<const char*>(l.weight);
    if (From == Source::codes) return reinterpret_cast<const char*>(l.codes + left * words);
    if (From == Source::rows) return weight + (left * words + start) * sizeof(u32);
    return weight + (start * PER_WORD * l.outputs + left) * sizeof(S);
  }

  // How far from its address a panel's nth byte is.
  FAS_INLINE std::uint64_t distance(std::uint64_t n) const {
    if (From == Source::codes || (From == Source::rows && !FP32)) return n;
    constexpr std::uint64_t RUN = (From == Source::rows ? FP32_DEPTH : PANEL) * sizeof(S);
    return n / RUN * (From == Source::rows ? l.inputs : l.outputs) * sizeof(S) + n % RUN;
  }

  const u32* panel(i64 left, i64 start, i64 depth, u32* room) const {
    using Bits = std::conditional_t<FP32, u32, u16>;
    const void* from = address(left, start);
    if (From == Source::codes) return static_cast<const u32*>(from);
    if (From == Source::rows) pack_rows(static_cast<const u32*>(from), words, l.outputs - left, depth, room);
    if (From == Source::columns) pack_columns(static_cast<const Bits*>(from), l.outputs, l.outputs - left, depth, room);
    return room;
  }
};

// A region of y, or of a matrix like it, to be written: its last reader may have been another core.
FAS_INLINE void fetch(const Linear& l, const void* matrix, Region r) {
  const i64 size = l.dtype == DType::f32 ? 4 : 2;
  for (i64 row = r.top; matrix && row < r.top + r.rows; ++row) {
    const char* from = static_cast<const char*>(matrix) + (row * l.outputs + r.left) * size;
    for (i64 byte = 0; byte < PANEL * size; byte += LINE) asm("prefetchw (%0)" : : "r"(from + byte));
  }
}

template <class S> FAS_INLINE void finish(const Linear& l, Region r, const float* tile) {
  if constexpr (std::is_same_v<S, std::int8_t>) {
    with_storage<float>(l.dtype, [&](auto* type) FAS_LAMBDA {
      finish_region<std::remove_pointer_t<decltype(type)>, true>(l, r, tile, PANEL);
    });
  } else {
    finish_region<S, false>(l, r, tile, PANEL);
  }
}

// S is the type of the weights, and of x.
template <class S, Source From, class Multiply = OfFloats> void run(const Linear& l, i64 threads) {
  constexpr bool INT8 = From == Source::codes, FP32 = Weights<S, From>::FP32;
  // Adding in pairs takes two registers more.
  constexpr int TILE_ROWS = std::is_same_v<Multiply, OfCodePairs> && REGISTERS == 16 ? 5 : 6;
  using Word = std::conditional_t<FP32, float, u32>;
  using Sum = std::conditional_t<INT8, std::int32_t, float>;
  const Weights<S, From> weights{l};
  const Word* x = static_cast<const Word*>(l.x);
  const i64 words = weights.words, panels = ceil_div(l.outputs, PANEL), most_depth = FP32 ? FP32_DEPTH : words;
  // A narrow layer has too few panels to share out evenly, so its rows are split further.
  const i64 least_blocks = threads > 1 ? ceil_div(TASKS_A_THREAD * threads, panels) : 1;
  const i64 blocks = greater(ceil_div(l.rows, FP32 || INT8 ? BLOCK_ROWS : BF16_BLOCK_ROWS), least_blocks);
  const i64 block = round_up(ceil_div(l.rows, blocks), TILE_ROWS);
  const auto make_room = [&](Arena& arena) {
    return arena.take<u32>(INT8 ? 0 : round_up(most_depth, WORD_LANES) * PANEL);
  };
  parallel_for(ceil_div(l.rows, block) * panels, threads, make_room, [&](i64 task, u32* room) {
    const i64 first = task / panels * block, last = lesser(first + block, l.rows), left = task % panels * PANEL;
    alignas(LINE) float tiles[(FP32 ? BLOCK_ROWS : TILE_ROWS) * PANEL];
    for (i64 start = 0; start < words; start += most_depth) {
      const i64 depth = lesser(most_depth, words - start);
      const bool ends = start + depth == words;
      const Word* panel = reinterpret_cast<const Word*>(weights.panel(left, start, depth, room));
      // The weights that come next are fetched a little with each word.
      const char* next = ends ? weights.address((task + 1) % panels * PANEL, 0) : weights.address(left, start + depth);
      const i64 pace = lesser(LINE, ceil_div(STRIP * sizeof(Word), ceil_div(last - first, TILE_ROWS)));
      i64 fetched = 0;
      in_even_pieces<TILE_ROWS>(first, last, [&](i64 top, auto rows) FAS_LAMBDA {
        const Region region{top, rows(), left, lesser<i64>(PANEL, l.outputs - left)};
        float* tile = FP32 ? tiles + (top - first) * PANEL : tiles;
        if (ends) fetch(l, l.y, region), fetch(l, l.slopes, region);
        // So are the next tile's tokens, where it reads whole rows: a block of them outgrows the second-level cache.
        const char* next_tokens = reinterpret_cast<const char*>(x + (top + rows()) * words);
        for (int j = 0; j < PANEL; j += STRIP) {
          const auto strip_row = [&](i64 k) FAS_LAMBDA {
            __builtin_prefetch(next + weights.distance(fetched));
            fetched += pace;
            if constexpr (!FP32 && STRIP == PANEL) {
              __builtin_prefetch(next_tokens, 0, 2);
              next_tokens += TILE_ROWS * sizeof(Word);
            }
            return panel + k * PANEL + j;
          };
          product_tile<rows(), PANEL_VECTORS, Sum, Multiply>(depth, Strided<Word>{x + top * words + start, words, 1},
                                                             strip_row, tile + j, PANEL, FP32 && start);
        }
        if (ends) finish<S>(l, region, tile);
      });
    }
  });
}

template <class S> void run_floats(const Linear& l, i64 threads) {
  l.transposed ? run<S, Source::columns>(l, threads) : run<S, Source::rows>(l, threads);
}

void run_codes(const Linear& l, i64 threads) {
  Linear coded = l;
  coded.inputs = round_up(l.inputs, CODE_GROUP);
  const Buffer<std::uint8_t> codes(l.rows * coded.inputs);
  const Buffer<Range> ranges(l.rows);
  quantize({l.x, codes.data(), ranges.data(), l.rows, l.inputs, l.dtype}, threads);
  coded.x = codes.data();
  coded.ranges = ranges.data();
  if (l.in_pairs) return run<std::int8_t, Source::codes, OfCodePairs>(coded, threads);
  run<std::int8_t, Source::codes, OfFourCodes>(coded, threads);
}

}  // namespace

void linear(const Linear& l, i64 threads) {
  if (l.codes) return run_codes(l, threads);
  if (l.dtype == DType::f32) return run_floats<float>(l, threads);
#if defined(__AVX512BF16__)
  run_floats<BFloat16>(l, threads);
#endif
}

}  // namespace fas::FAS_ISA
#endif
