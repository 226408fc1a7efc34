// Self-attention for a few hundred tokens. A task is one head of one image, or a part of its queries, in cache.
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
    const S* packed = nullptr;  // the head whose keys and values it holds
  };

  Plan(const Attention& a, bool backward)
      : N(a.tokens),
        size(a.size),
        dim(a.heads * a.size),
        scale(T(a.scale)),
        across(round_up(N, L)),
        wide(round_up(size, L)),
        words(ceil_div(size, P)),
        block(round_up(ceil_div(N, ceil_div(N, backward ? 96 : 12)), 6)) {}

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

  // One head of one image. `out` is the output's gradient in the backward pass.
  struct Head {
    const S* q;
    S *out, *grad_q;
  };

  // One of `parts` parts of the queries.
  void forward(Head head, Head next, i64 part, i64 parts, Workspace& w) const {
    const auto [q, out, _] = head;
    if (w.packed != q) {
      transposed(q + dim, w.rows, w.keys);
      down_columns(q + 2 * dim, 3 * dim, N, size, w.values, wide);
      w.packed = q;
    }
    const i64 blocks = ceil_div(N, block), end = blocks * (part + 1) / parts * block;
    for (i64 top = blocks * part / parts * block; top < end; top += block) {
      const i64 rows = lesser(block, N - top);
      softmax(q, top, rows, next, w);
      times(w.scores, rows, w.values, w);
      for (i64 i = 0; i < rows; ++i) put(out + (top + i) * dim, w.out + i * wide, w.shares[i]);
    }
  }

  void backward(Head head, Head next, const Workspace& w) const {
    const auto [q, grad_out, grad_q] = head;
    transposed(q + dim, w.rows, w.keys);
    transposed(q + 2 * dim, w.rows, w.values);
    down_columns(q + dim, 3 * dim, N, size, w.other, wide);
    for (i64 top = 0; top < N; top += block) {
      const i64 rows = lesser(block, N - top);
      softmax(q, top, rows, next, w);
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
        } else if (sizeof(From) == 2 && j + 2 * L <= columns) {
          store(to + j / 2, read<Words>(from + j));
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

  // A head's rows lie far apart, so the processor would not fetch them by itself.
  FAS_INLINE void fetch(Head head, i64 token) const {
    for (i64 j = 0; j < size; j += 64 / sizeof(S)) {
      __builtin_prefetch(head.out + token * dim + j, 0, 2);
      for (i64 part = 3 * token; part < 3 * token + 3; ++part) {
        __builtin_prefetch(head.q + part * dim + j, 0, 2);
        if (head.grad_q) __builtin_prefetch(head.grad_q + part * dim + j, 0, 2);
      }
    }
  }

  // Leaves the numerators in `scores`, and the reciprocal of each row's sum in `shares`.
  void softmax(const S* q, i64 top, i64 rows, Head next, const Workspace& w) const {
    along_rows(q + top * 3 * dim, 3 * dim, rows, size, w.rows, wide);
    matmul(rows, N, words, Strided<W>{w.rows, wide, 1}, w.keys, across, w.scores, across);
    in_pieces<6>(0, rows, [&](i64 first, auto count) FAS_LAMBDA {
      for (i64 i = first; i < first + count(); ++i) fetch(next, top + i);
      exponentiate<count()>(w.scores + first * across, w.shares + first);
    });
  }

  // Several rows side by side, since each alone is one long chain of dependent instructions.
  template <int Rows> FAS_INLINE void exponentiate(T* scores, T* shares) const {
    const i64 across = this->across, last = across - L;
    const auto real = lanes_before<T>(N - last);
    V peaks[Rows], totals[Rows] = {};
    FAS_UNROLL
    for (int i = 0; i < Rows; ++i) {
      peaks[i] = real ? load(scores + i * across + last) : splat(T(-__builtin_inf()));
      store(scores + i * across + last, peaks[i]);
    }
    for (i64 j = 0; j < last; j += L) {
      FAS_UNROLL
      for (int i = 0; i < Rows; ++i) {
        const V score = load(scores + i * across + j);
        peaks[i] = score > peaks[i] ? score : peaks[i];
      }
    }
    FAS_UNROLL
    for (int i = 0; i < Rows; ++i) peaks[i] = splat(largest(peaks[i]));
    const T scale = this->scale;
    for (i64 j = 0; j <= last; j += L) {
      FAS_UNROLL
      for (int i = 0; i < Rows; ++i) {
        V numerator = load(scores + i * across + j) - peaks[i];
        if constexpr (P == 2) {
          numerator = rough_power_of_two(numerator * (scale * 1.44269504f));
        } else {
          numerator = Exp()(numerator * scale);
        }
        store(scores + i * across + j, numerator);
        totals[i] += numerator;
      }
    }
    sum_each<Rows>(totals);
    for (int i = 0; i * L < Rows; ++i) store(shares + i * L, 1 / totals[i], Rows - i * L);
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
    const Plan<S> plan(a, backward);
    const auto head = [&](i64 task) {
      const i64 image = task / a.heads * a.tokens * a.heads * a.size, first = task % a.heads * a.size;
      return typename Plan<S>::Head{static_cast<const S*>(a.qkv) + 3 * image + first,
                                    static_cast<S*>(a.grad_qkv ? a.grad_out : a.out) + image + first,
                                    backward ? static_cast<S*>(a.grad_qkv) + 3 * image + first : nullptr};
    };
    // Where heads are too few to share out evenly, the forward pass splits their queries.
    const i64 heads = a.batch * a.heads, parts = backward || threads == 1 || heads >= 8 * threads ? 1 : 4;
    parallel_for(
        heads * parts, threads, [&](Arena& arena) { return plan.workspace(arena, backward); },
        [&](i64 task, auto& workspace) {
          const auto own = head(task / parts), next = head(lesser(task / parts + 1, heads - 1));
          backward ? plan.backward(own, next, workspace) : plan.forward(own, next, task % parts, parts, workspace);
        });
  });
}

}  // namespace

void attention_forward(const Attention& a, i64 threads) { run(a, threads, false); }
void attention_backward(const Attention& a, i64 threads) { run(a, threads, true); }

}  // namespace fas::FAS_ISA
