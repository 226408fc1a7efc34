// The passes over rows before and after a frozen layer's matrix product.
#include "epilogue.h"
#include "parallel.h"

namespace fas::FAS_ISA {
namespace {

// body(first row, rows), in tasks of some thousands of values.
template <class Body> void for_rows(i64 rows, i64 columns, i64 threads, Body body) {
  const i64 step = ceil_div(16384, columns);
  parallel_for(ceil_div(rows, step), threads, [&](i64 task) { body(task * step, lesser(step, rows - task * step)); });
}

// Zero is always within it. Its scale is NaN if any value is not finite.
template <class S> FAS_INLINE Range range_of(const S* values, i64 count) {
  Floats high{}, low{}, poison{};
  for_vectors<float>(count, [&](i64 i, i64 n) FAS_LAMBDA {
    const Floats v = load(values + i, n);
    high = v > high ? v : high;
    low = v < low ? v : low;
    poison = bits_as<Floats>(bits_as<Words>(poison) | bits_as<Words>(v * 0.0f));
  });
  const float offset = -largest(-low);
  return {greater((largest(high) - offset) / 255, 1e-30f) + sum(poison), offset};
}

template <class S> FAS_INLINE void encode(const S* values, i64 count, Range range, std::uint8_t* codes) {
  const float inverse = 1 / range.scale;
  for_vectors<float>(count, [=](i64 i, i64 n) FAS_LAMBDA {
    const Floats rounded = (load(values + i, n) - range.offset) * inverse + 0x1p23f;  // into the low bits
    const auto bytes = low_bytes(bits_as<Words>(rounded));
    n == LANES<float> ? write(codes + i, bytes) : copy_short(codes + i, &bytes, n);
  });
}

}  // namespace

void quantize(const Quantize& q, i64 threads) {
  with_storage<float>(q.dtype, [&](auto* type) {
    for_rows(q.rows, q.columns, threads, [q](i64 top, i64 rows) {
      const auto* values = decltype(type)(q.values);
      // In two loops, so that one row's reductions overlap the next row.
      for (i64 i = top; i < top + rows; ++i) q.ranges[i] = range_of(values + i * q.columns, q.columns);
      for (i64 i = top; i < top + rows; ++i)
        encode(values + i * q.columns, q.columns, q.ranges[i], q.codes + i * q.columns);
    });
  });
}

void linear_epilogue(const Linear& l, i64 threads) {
  with_any_storage(l.dtype, [&](auto* type) {
    using S = std::remove_pointer_t<decltype(type)>;
    for_rows(l.rows, l.outputs, threads, [&](i64 top, i64 rows) {
      const Region region{top, rows, 0, l.outputs};
      if (!l.ranges)
        return finish_region<S, false>(l, region, static_cast<const S*>(l.product) + top * l.outputs, l.outputs);
      if constexpr (!std::is_same_v<S, double>)
        finish_region<S, true>(l, region, static_cast<const float*>(l.product) + top * l.outputs, l.outputs);
    });
  });
}

}  // namespace fas::FAS_ISA
