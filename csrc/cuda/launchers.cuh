// Which kernels each operation queues, and on how many blocks.
#pragma once

#include "histogram.cuh"
#include "style.cuh"

namespace fas::cuda {

// Rows of partial sums. They depend on the shape alone, so every GPU adds in the same order.
inline i64 histogram_groups(i64 batch, i64 height, i64 width) {
  return lesser<i64>(histogram::tile_count(batch, height, width, histogram::TILE), 512);
}

inline void histogram_forward(const Histogram& h, i64 stream) {
  using namespace histogram;
  with_storage(h.dtype, [&](auto type) {
    launch(forward<decltype(type)>, tile_count(h.batch, h.height, h.width, INNER), THREADS, stream, h);
  });
}

inline void histogram_backward(const Histogram& h, i64 stream) {
  using namespace histogram;
  const i64 blocks = ceil_div(h.parameter_count(), 9) + tile_count(h.batch, h.height, h.width, TILE);
  with_storage(h.dtype, [&](auto type) {
    launch(backward_partials<decltype(type)>, h.groups, THREADS, stream, h);
    launch(backward_finish<decltype(type)>, blocks, THREADS, stream, h);
  });
}

inline i64 style_row_blocks(const Style& s) { return lesser<i64>(s.domains * s.samples * s.length, 1 << 16); }

inline void style_basis(const Style& s, i64 stream) {
  with_storage(s.dtype, [&](auto type) {
    launch(style::basis<decltype(type)>, style_row_blocks(s), style::THREADS, stream, s);
  });
}

inline void style_forward(const Style& s, i64 stream) {
  using namespace style;
  const bool rounded = s.dtype == DType::bf16 && !s.token_space;  // to be multiplied on tensor cores
  launch(rounded ? coefficients<__nv_bfloat16> : coefficients<float>, coefficient_blocks(s), THREADS, stream, s);
  launch(total, 1, THREADS, stream, s);
}

inline void style_backward(const Style& s, i64 stream) {
  with_storage(s.dtype, [&](auto type) {
    launch(style::gradient<decltype(type)>, style_row_blocks(s), style::THREADS, stream, s);
  });
}

}  // namespace fas::cuda
