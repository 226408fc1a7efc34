// What follows a frozen layer's matrix product: the scales of 8-bit operands, the bias and the activation.
#pragma once

#include "../common/block.h"
#include "activation_table.h"
#include "panels.h"

namespace fas::FAS_ISA {

struct Region {
  i64 top, rows, left, columns;
};

// Writes a region of y, whose products start at `product`, with rows `stride` apart. S is y's type.
template <class S, bool Int8, class P>
__attribute__((noinline)) void finish_region(const Linear& layer, Region r, const P* product, i64 stride) {
  using V = Vec<Computed<S>>;
  const Linear l = layer;  // or each store would make the compiler read it again
  const auto with = [&](auto epilogue) FAS_LAMBDA {
    const S* bias = l.bias ? static_cast<const S*>(l.bias) + r.left : nullptr;
    const float *scales = Int8 ? l.code_scales + r.left : nullptr, *sums = Int8 ? l.code_sums + r.left : nullptr;
    for (i64 row = r.top; row < r.top + r.rows; ++row, product += stride) {
      const i64 start = row * l.outputs + r.left;
      S *y = static_cast<S*>(l.y) + start, *slopes = l.slopes ? static_cast<S*>(l.slopes) + start : nullptr;
      const Range range = Int8 ? l.ranges[row] : Range{};
      const auto finish_vector = [=](i64 j, i64 n) FAS_LAMBDA {
        V v = load(product + j, n);
        if constexpr (Int8) v = range.scale * load(scales + j, n) * v + range.offset * load(sums + j, n);
        store(y + j, epilogue(bias ? v + load(bias + j, n) : v, slopes, j, n), n);
      };
      if (VECTOR_BYTES == 64 && r.columns == PANEL) {  // with narrower vectors it would only slow the build
        FAS_UNROLL
        for (int j = 0; j < PANEL; j += LANES<Computed<S>>) finish_vector(j, LANES<Computed<S>>);
      } else {
        for_vectors<Computed<S>>(r.columns, finish_vector);
      }
    }
  };
  const auto with_gelu = [&](auto gelu) FAS_LAMBDA {
    if (!l.slopes) return with([=](V v, S*, i64, i64) FAS_LAMBDA { return gelu(v).value; });
    with([=](V v, S* slopes, i64 j, i64 n) FAS_LAMBDA {
      const Activation<V> result = gelu(v);
      store(slopes + j, result.slope, n);
      return result.value;
    });
  };
  if (l.epilogue == Epilogue::none) return with([](V v, S*, i64, i64) FAS_LAMBDA { return v; });
  if (l.epilogue == Epilogue::times_slopes)
    return with([](V v, S* slopes, i64 j, i64 n) FAS_LAMBDA { return v * load(slopes + j, n); });
  const bool quick = l.epilogue == Epilogue::quick_gelu;
#if defined(__AVX512F__)
  if constexpr (Int8 || std::is_same_v<S, BFloat16>)
    return with_gelu(quick ? tabled<quick_gelu<Floats>>() : tabled<exact_gelu<Floats>>());
#endif
  if (quick) return with_gelu([](V v) FAS_LAMBDA { return quick_gelu(v); });
  with_gelu([](V v) FAS_LAMBDA {
    Activation<V> result = exact_gelu(v);
    if constexpr (Int8) result.value = rough_gelu(v);
    return result;
  });
}

}  // namespace fas::FAS_ISA
