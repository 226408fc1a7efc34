// Small matrix products on operands that are already in cache, with the sums held in registers.
#pragma once

#include "multiply.h"

namespace fas::FAS_ISA {

template <int N> using Count = std::integral_constant<int, N>;

// Covers [0, total) with calls of body(start, Count<n>): pieces of N, then smaller ones.
template <int N, class Body> FAS_INLINE void in_pieces(i64 start, i64 total, Body body) {
  for (; start + N <= total; start += N) body(start, Count<N>());
  if constexpr (N > 1) in_pieces<(N > 4 ? 4 : N > 2 ? 2 : 1)>(start, total, body);
}

// Calls body(Count<count>), for a count from 1 to Most.
template <int Most, class Body> FAS_INLINE void with_count(i64 count, Body body) {
  if constexpr (Most > 1)
    if (count < Most) return with_count<Most - 1>(count, body);
  body(Count<Most>());
}

// Like in_pieces, but their sizes differ by at most one: a last tile of a row or two would wait for its own sums.
template <int Most, class Body> FAS_INLINE void in_even_pieces(i64 start, i64 total, Body body) {
  const i64 pieces = ceil_div(total - start, Most), size = (total - start) / pieces, larger = (total - start) % pieces;
  for (i64 piece = 0; piece < pieces; ++piece) {
    const i64 count = size + (piece < larger);
    with_count<Most>(count, [&](auto known) FAS_LAMBDA { body(start, known); });
    start += count;
  }
}

template <class W> struct Strided {
  const W* data;
  i64 row, step;  // element (i, k) is data[i * row + k * step]
};

// c[i, j] (+)= sum_k a(i, k) * b_row(k)[j] for a tile of Rows rows and Vectors vectors, summed in Sum.
template <int Rows, int Vectors, class Sum, class Multiply = OfFloats, class W, class T, class BRow>
FAS_INLINE void product_tile(i64 depth, Strided<W> a, BRow b_row, T* c, i64 c_stride, bool add) {
  Vec<Sum> sums[Rows][Vectors] = {};
  for (i64 k = 0; k < depth; ++k, a.data += a.step) {
    const W* from = b_row(k);
    Vec<W> b[Vectors];
    FAS_UNROLL
    for (int j = 0; j < Vectors; ++j) b[j] = load(from + j * LANES<T>);
    FAS_UNROLL
    for (int i = 0; i < Rows; ++i) {
      const Vec<W> factor = splat(read<W>(a.data + i * a.row));
      FAS_UNROLL
      for (int j = 0; j < Vectors; ++j) sums[i][j] = Multiply::add(sums[i][j], factor, b[j]);
    }
  }
  FAS_UNROLL
  for (int i = 0; i < Rows; ++i) {
    FAS_UNROLL
    for (int j = 0; j < Vectors; ++j) {
      T* to = c + i * c_stride + j * LANES<T>;
      const Vec<T> total = __builtin_convertvector(sums[i][j], Vec<T>);
      store(to, add ? load(to) + total : total);
    }
  }
}

// Columns are rounded up to whole vectors, which b and c must have room for.
template <int Rows, int Vectors, class W, class T, class BRow>
FAS_INLINE void product(i64 rows, i64 columns, i64 depth, Strided<W> a, BRow b_row, T* c, i64 c_stride, bool add) {
  in_pieces<Vectors>(0, ceil_div(columns, LANES<T>), [&](i64 vector, auto vectors) FAS_LAMBDA {
    const i64 j = vector * LANES<T>;
    in_pieces<Rows>(0, rows, [&](i64 i, auto tile_rows) FAS_LAMBDA {
      product_tile<tile_rows(), vectors(), T>(
          depth, Strided<W>{a.data + i * a.row, a.row, a.step}, [&](i64 k) FAS_LAMBDA { return b_row(k) + j; },
          c + i * c_stride + j, c_stride, add);
    });
  });
}

constexpr int PANEL_VECTORS = REGISTERS / 8;

// c (+)= a b for a row-major b.
template <class W, class T>
__attribute__((noinline)) void matmul(i64 rows, i64 columns, i64 depth, Strided<W> a, const W* b, i64 b_stride, T* c,
                                      i64 c_stride, bool add = false) {
  constexpr i64 DEPTH = 64;  // short sums round less, and keep their part of b close
  for (i64 start = 0; start < depth; start += DEPTH, a.data += DEPTH * a.step, b += DEPTH * b_stride) {
    product<6, PANEL_VECTORS>(
        rows, columns, lesser(DEPTH, depth - start), a, [&](i64 k) FAS_LAMBDA { return b + k * b_stride; }, c, c_stride,
        add || start);
  }
}

// A tile for operands with few rows: as many as the paper has channels.
constexpr int NARROW_ROWS = REGISTERS / 4, NARROW_VECTORS = 3;

// take(i, j, dot product of a_row(i) and b_row(j)), over `depth` values rounded up to whole vectors.
template <class T, class ARow, class BRow, class Take>
FAS_INLINE void dot_products(i64 a_rows, i64 b_rows, i64 depth, ARow a_row, BRow b_row, Take take) {
  in_pieces<NARROW_VECTORS>(0, b_rows, [&](i64 j0, auto columns) FAS_LAMBDA {
    in_pieces<NARROW_ROWS>(0, a_rows, [&](i64 i0, auto rows) FAS_LAMBDA {
      constexpr int M = rows(), N = columns();
      Vec<T> sums[M * N] = {};
      for (i64 k = 0; k < depth; k += LANES<T>) {
        Vec<T> b[N];
        FAS_UNROLL
        for (int j = 0; j < N; ++j) b[j] = load(b_row(j0 + j) + k);
        FAS_UNROLL
        for (int i = 0; i < M; ++i) {
          Vec<T> a = load(a_row(i0 + i) + k);
#if defined(__AVX2__)
          asm("" : "+v"(a));  // one load for all N products
#endif
          FAS_UNROLL
          for (int j = 0; j < N; ++j) sums[j * M + i] += a * b[j];
        }
      }
      sum_each<M * N>(sums);
      T totals[round_up(M * N, LANES<T>)];
      FAS_UNROLL
      for (int v = 0; v * LANES<T> < M * N; ++v) store(totals + v * LANES<T>, sums[v]);
      FAS_UNROLL
      for (int j = 0; j < N; ++j) {
        FAS_UNROLL
        for (int i = 0; i < M; ++i) take(i0 + i, j0 + j, totals[j * M + i]);
      }
    });
  });
}

}  // namespace fas::FAS_ISA
