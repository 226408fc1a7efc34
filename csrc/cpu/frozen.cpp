// The passes around a frozen matrix product, which oneDNN takes through torch: GELU, and 8-bit codes.
#include "../common/block.h"
#include "activation.h"
#include "parallel.h"
#include "storage.h"

namespace fas::FAS_ISA {
namespace {

constexpr i64 SPAN = 16384;  // values in one task

// body(row) for every row, in tasks of about SPAN values.
template <class Body> void for_rows(i64 rows, i64 columns, i64 threads, Body body) {
  const i64 step = ceil_div(SPAN, columns);
  parallel_for(ceil_div(rows, step), threads, [&](i64 task) {
    for (i64 row = task * step; row < lesser(rows, (task + 1) * step); ++row) body(row);
  });
}

template <bool Quick, bool Slope, class S> void gelu_span(const S* x, S* y, S* slope, i64 count) {
  for_vectors<Computed<S>>(count, [=](i64 i, i64 n) FAS_LAMBDA {
    const auto result = Quick ? quick_gelu(load(x + i, n)) : exact_gelu(load(x + i, n));
    store(y + i, result.value, n);
    if (Slope) store(slope + i, result.slope, n);
  });
}

}  // namespace

void gelu(const Gelu& g, i64 threads) {
  with_any_storage(g.dtype, [&](auto* type) {
    using S = std::remove_pointer_t<decltype(type)>;
    const auto span = g.quick ? (g.slope ? gelu_span<true, true, S> : gelu_span<true, false, S>)
                              : (g.slope ? gelu_span<false, true, S> : gelu_span<false, false, S>);
    parallel_for(ceil_div(g.count, SPAN), threads, [&](i64 task) {
      const i64 at = task * SPAN;
      span(static_cast<const S*>(g.x) + at, static_cast<S*>(g.y) + at,
           g.slope ? static_cast<S*>(g.slope) + at : nullptr, lesser(SPAN, g.count - at));
    });
  });
}

void quantize(const Quantize& q, i64 threads) {
  with_storage<float>(q.dtype, [&](auto* type) {
    for_rows(q.rows, q.columns, threads, [q](i64 row) {
      const auto* values = decltype(type)(q.values) + row * q.columns;
      Floats high{}, low{}, poison{};  // the last is NaN if any value is not finite
      for_vectors<float>(q.columns, [&](i64 i, i64 n) FAS_LAMBDA {
        const Floats v = load(values + i, n);
        high = v > high ? v : high;
        low = v < low ? v : low;
        poison += v * 0.0f;
      });
      const float offset = -largest(-low), scale = greater((largest(high) - offset) / 255, 1e-30f), inverse = 1 / scale;
      q.scales[row] = scale + sum(poison);
      q.offsets[row] = offset;
      std::uint8_t* codes = q.codes + row * q.columns;
      for_vectors<float>(q.columns, [=](i64 i, i64 n) FAS_LAMBDA {
        const auto bytes =
            low_bytes(bits_as<Words>((load(values + i, n) - offset) * inverse + 0x1p23f));  // the addition rounds
        n == LANES<float> ? write(codes + i, bytes) : copy_short(codes + i, &bytes, n);
      });
    });
  });
}

void dequantize(const Dequantize& d, i64 threads) {
  with_storage<float>(d.dtype, [&](auto* type) {
    for_rows(d.rows, d.columns, threads, [d](i64 row) {
      const float *product = d.product + row * d.columns, scale = d.scales[row], offset = d.offsets[row];
      auto* values = decltype(type)(d.values) + row * d.columns;
      for_vectors<float>(d.columns, [=](i64 i, i64 n) FAS_LAMBDA {
        store(values + i, scale * load(product + i, n) + offset * load(d.weight_sums + i, n) + load(d.bias + i, n), n);
      });
    });
  });
}

}  // namespace fas::FAS_ISA
