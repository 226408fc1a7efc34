// Self-attention for a few hundred tokens. A task is one head of one image, which stays in cache.
//
// Whole rows of scores are in memory at once, so the backward pass needs nothing but qkv. With
// AVX512-BF16, bf16 operands are packed two to a word along the axis that a product sums over.
#include "../common/block.h"
#include "matmul.h"
#include "parallel.h"
#include "transpose.h"

namespace fas::FAS_ISA {
namespace {

// S is stored, T is computed, and W holds P values for the matrix products.
template <class S> class Plan {
  using T = Computed<S>;
  using V = Vec<T>;
#if defined(__AVX512BF16__)
  using W = std::conditional_t<std::is_same_v<S, BFloat16>, u32, T>;
#else
  using W = T;
#endif
  static constexpr int L = LANES<T>, P = std::is_same_v<W, T> ? 1 : 2;

 public:
  struct Workspace {
    W *rows, *pairs, *keys, *values, *other, *weights;
    T *scores, *grad_scores, *out, *shares, *grad_keys, *grad_values;
  };

  explicit Plan(const Attention& a)
      : N(a.tokens),
        size(a.size),
        dim(a.heads * a.size),
        scale(T(a.scale)),
        across(round_up(N, L)),
        wide(round_up(size, L)),
        words(ceil_div(size, P)),
        block(round_up(ceil_div(N, ceil_div(N, 96)), 6)) {}

  Workspace workspace(Arena& arena, bool backward) const {
    const auto head = [&] { return arena.take<W>(across * wide); };
    const auto scores = [&](bool wanted) { return arena.take<T>(wanted * block * across); };
    const auto sums = [&] { return arena.take<T>(backward * N * wide); };
    return {head(),
            head(),
            head(),
            head(),
            head(),
            arena.take<W>(block * across),
            scores(true),
            scores(backward),
            arena.take<T>(block * wide),
            arena.take<T>(block),
            sums(),
            sums()};
  }

  void forward(const S* q, S* out, const Workspace& w) const {
    transposed(q + dim, w.rows, w.keys);
    down_columns(q + 2 * dim, 3 * dim, N, size, w.values, wide);
    for (i64 top = 0; top < N; top += block) {
      const i64 rows = lesser(block, N - top);
      softmax(q + top * 3 * dim, rows, w);
      times(w.scores, rows, w.values, w);
      for (i64 i = 0; i < rows; ++i) put(out + (top + i) * dim, w.out + i * wide, w.shares[i]);
    }
  }

  void backward(const S* q, const S* grad_out, S* grad_q, const Workspace& w) const {
    transposed(q + dim, w.rows, w.keys);
    transposed(q + 2 * dim, w.rows, w.values);
    down_columns(q + dim, 3 * dim, N, size, w.other, wide);
    for (i64 top = 0; top < N; top += block) {
      const i64 rows = lesser(block, N - top);
      softmax(q + top * 3 * dim, rows, w);
      along_rows(grad_out + top * dim, dim, rows, size, w.rows, wide);
      matmul(rows, N, words, Strided<W>{w.rows, wide, 1}, w.values, across, w.grad_scores, across);
      for (i64 i = 0; i < rows; ++i) {
        T *p = w.scores + i * across, *grad = w.grad_scores + i * across;
        const T share = w.shares[i];
        V total{};
        for (i64 j = 0; j < across; j += L) total += load(p + j) * load(grad + j);
        const T mean = sum(total) * share;
        for (i64 j = 0; j < across; j += L) {
          const V probability = load(p + j) * share;
          store(p + j, probability);
          store(grad + j, probability * (load(grad + j) - mean));
        }
      }
      times(w.grad_scores, rows, w.other, w);
      for (i64 i = 0; i < rows; ++i) put(grad_q + (top + i) * 3 * dim, w.out + i * wide, scale);
      transposed_times(w.scores, rows, grad_out + top * dim, dim, w.grad_values, top > 0, w);
      transposed_times(w.grad_scores, rows, q + top * 3 * dim, 3 * dim, w.grad_keys, top > 0, w);
    }
    for (i64 i = 0; i < N; ++i) {
      put(grad_q + (i * 3 + 1) * dim, w.grad_keys + i * wide, scale);
      put(grad_q + (i * 3 + 2) * dim, w.grad_values + i * wide, 1);
    }
  }

 private:
  // Words of neighbours in a row.
  template <class From>
  static void along_rows(const From* from, i64 stride, i64 rows, i64 columns, W* to, i64 to_stride) {
    for (i64 i = 0; i < rows; ++i, from += stride, to += to_stride) {
      for (i64 j = 0; j < columns; j += P * L) {
        if constexpr (P == 1) {
          store(to + j, load(from + j, columns - j));
        } else {
          store(to + j / 2,
                in_order(load(from + j, columns - j), j + L < columns ? load(from + j + L, columns - j - L) : V{}));
        }
      }
    }
  }

  // Words of neighbours in a column.
  template <class From>
  static void down_columns(const From* from, i64 stride, i64 rows, i64 columns, W* to, i64 to_stride) {
    for (i64 i = 0; i < rows; i += P, from += P * stride, to += to_stride) {
      for_vectors<T>(columns, [&](i64 j, i64 n) FAS_LAMBDA {
        if constexpr (P == 1) {
          store(to + j, load(from + j, n));
        } else {
          store(to + j, in_pairs(load(from + j, n), i + 1 < rows ? load(from + stride + j, n) : V{}));
        }
      });
    }
  }

  // Keys or values as [words, across].
  void transposed(const S* from, W* rows, W* to) const {
    along_rows(from, 3 * dim, N, size, rows, wide);
    clear(rows + N * wide, (across - N) * wide);
    for (i64 i = 0; i < across; i += L) rows_to_vectors(rows + i * wide, wide, words, to + i, across);
  }

  // Leaves the numerators in `scores`, and the reciprocal of each row's sum in `shares`.
  void softmax(const S* q, i64 rows, const Workspace& w) const {
    along_rows(q, 3 * dim, rows, size, w.rows, wide);
    matmul(rows, N, words, Strided<W>{w.rows, wide, 1}, w.keys, across, w.scores, across);
    const i64 last = across - L;
    const T scale = this->scale;
    const auto real = lanes_before<T>(N - last);
    for (i64 i = 0; i < rows; ++i) {
      T* row = w.scores + i * across;
      V high = real ? load(row + last) : splat(T(-__builtin_inf()));
      store(row + last, high);
      for (i64 j = 0; j < last; j += L) high = load(row + j) > high ? load(row + j) : high;
      w.shares[i] = largest(high);
    }
    for (i64 i = 0; i < rows; ++i) {
      T *row = w.scores + i * across, peak = w.shares[i];
      V total{};
      for (i64 j = 0; j <= last; j += L) {
        const V numerator = Exp()((load(row + j) - peak) * scale);
        store(row + j, numerator);
        total += numerator;
      }
      w.shares[i] = 1 / sum(total);
    }
  }

  // out = scores [rows, N] times a packed [N, size]
  void times(const T* scores, i64 rows, const W* right, const Workspace& w) const {
    const W* left = reinterpret_cast<const W*>(scores);
    if (P == 2) along_rows(scores, across, rows, across, w.weights, across), left = w.weights;
    matmul(rows, size, ceil_div(N, P), Strided<W>{left, across, 1}, right, wide, w.out, wide);
  }

  // sums (+)= scores [rows, N], transposed, times [rows, size] of a tensor
  void transposed_times(const T* scores, i64 rows, const S* right, i64 stride, T* sums, bool add,
                        const Workspace& w) const {
    const W* left = reinterpret_cast<const W*>(scores);
    if (P == 2) down_columns(scores, across, rows, across, w.weights, across), left = w.weights;
    down_columns(right, stride, rows, size, w.pairs, wide);
    matmul(N, size, ceil_div(rows, P), Strided<W>{left, 1, across}, w.pairs, wide, sums, wide, add);
  }

  FAS_INLINE void put(S* to, const T* row, T factor) const {
    for_vectors<T>(size, [=](i64 j, i64 n) FAS_LAMBDA { store(to + j, load(row + j) * factor, n); });
  }

  const i64 N, size, dim;
  const T scale;
  const i64 across, wide, words, block;
};

void run(const Attention& a, i64 threads, bool backward) {
  with_any_storage(a.dtype, [&](auto* type) {
    using S = std::remove_pointer_t<decltype(type)>;
    const Plan<S> plan(a);
    parallel_for(
        a.batch * a.heads, threads, [&](Arena& arena) { return plan.workspace(arena, backward); },
        [&](i64 task, const auto& workspace) {
          const i64 image = task / a.heads * a.tokens * a.heads * a.size, head = task % a.heads * a.size;
          const S* q = static_cast<const S*>(a.qkv) + 3 * image + head;
          S* out = static_cast<S*>(a.out) + image + head;
          backward ? plan.backward(q, out, static_cast<S*>(a.grad_qkv) + 3 * image + head, workspace)
                   : plan.forward(q, out, workspace);
        });
  });
}

}  // namespace

void attention_forward(const Attention& a, i64 threads) { run(a, threads, false); }
void attention_backward(const Attention& a, i64 threads) { run(a, threads, true); }

}  // namespace fas::FAS_ISA
