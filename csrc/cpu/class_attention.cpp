// The first token's attention, with no key or value computed; fas/ops/class_attention.py has the equations.
// A task is one head of one image.
#include "../common/block.h"
#include "matmul.h"
#include "parallel.h"

namespace fas::FAS_ISA {
namespace {

// out[i] = the dot product of row i and the vector
template <class S, class T> void times_vector(const S* matrix, i64 rows, i64 columns, const T* vector, T* out) {
  in_pieces<8>(0, rows, [&](i64 top, auto count) FAS_LAMBDA {
    constexpr int ROWS = count();
    Vec<T> sums[ROWS] = {};
    for_vectors<T>(columns, [&](i64 j, i64 n) FAS_LAMBDA {
      FAS_UNROLL
      for (int i = 0; i < ROWS; ++i) sums[i] += load(matrix + (top + i) * columns + j, n) * load(vector + j, n);
    });
    sum_each<ROWS>(sums);
    for (int i = 0; i * LANES<T> < ROWS; ++i) store(out + top + i * LANES<T>, sums[i], ROWS - i * LANES<T>);
  });
}

// out = the sum of the rows, each times its factor
template <class S, class T> void mix_rows(const S* matrix, i64 rows, i64 columns, const T* factors, T* out) {
  clear(out, columns);
  in_pieces<8>(0, rows, [&](i64 top, auto count) FAS_LAMBDA {
    constexpr int ROWS = count();
    for_vectors<T>(columns, [&](i64 j, i64 n) FAS_LAMBDA {
      Vec<T> part{};
      FAS_UNROLL
      for (int i = 0; i < ROWS; ++i) part += load(matrix + (top + i) * columns + j, n) * factors[top + i];
      store(out + j, load(out + j) + part);
    });
  });
}

template <class T> void softmax(T* scores, i64 count, T scale) {
  T peak = scores[0], total = 0;
  for (i64 i = 1; i < count; ++i) peak = greater(peak, scores[i]);
  for_vectors<T>(count,
                 [&](i64 i, i64 n) FAS_LAMBDA { store(scores + i, Exp()((load(scores + i, n) - peak) * scale), n); });
  for (i64 i = 0; i < count; ++i) total += scores[i];
  for (i64 i = 0; i < count; ++i) scores[i] /= total;
}

template <class S> void run(const ClassAttention& a, i64 threads) {
  using T = Computed<S>;
  struct Workspace {
    T *wide, *narrow, *scores;
  };
  const auto make = [&](Arena& arena) {
    return Workspace{arena.take<T>(a.dim), arena.take<T>(a.size), arena.take<T>(a.tokens)};
  };
  parallel_for(a.heads * a.batch, threads, make, [&](i64 task, const Workspace& w) {
    enum Part { QUERIES, KEYS, VALUES };
    const i64 head = task / a.batch, image = task % a.batch;
    const S* x = static_cast<const S*>(a.x) + image * a.tokens * a.dim;
    const auto first_output = [&](Part part) { return (part * a.heads + head) * a.size; };
    const auto weight = [&](Part part) { return static_cast<const S*>(a.weight) + first_output(part) * a.dim; };
    const auto project = [&](Part part) {
      times_vector(weight(part), a.size, a.dim, w.wide, w.narrow);
      if (!a.bias) return;
      const S* bias = static_cast<const S*>(a.bias) + first_output(part);
      for_vectors<T>(a.size,
                     [&](i64 i, i64 n) FAS_LAMBDA { store(w.narrow + i, load(w.narrow + i, n) + load(bias + i, n)); });
    };
    convert(w.wide, x, a.dim);
    project(QUERIES);
    mix_rows(weight(KEYS), a.size, a.dim, w.narrow, w.wide);
    times_vector(x, a.tokens, a.dim, w.wide, w.scores);
    softmax(w.scores, a.tokens, T(1 / __builtin_sqrt(double(a.size))));
    mix_rows(x, a.tokens, a.dim, w.scores, w.wide);
    project(VALUES);
    convert(static_cast<S*>(a.out) + (image * a.heads + head) * a.size, w.narrow, a.size);
  });
}

}  // namespace

void class_attention(const ClassAttention& a, i64 threads) {
  with_any_storage(a.dtype, [&](auto* type) { run<std::remove_pointer_t<decltype(type)>>(a, threads); });
}

}  // namespace fas::FAS_ISA
