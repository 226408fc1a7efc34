// The junction between two branches of a block, a few rows at a time: each token is read and written
// once, and both adapter projections work on it while it is in cache.
#include "../common/block.h"
#include "activation.h"
#include "matmul.h"
#include "parallel.h"

namespace fas::FAS_ISA {
namespace {

constexpr i64 ROWS = 3 * NARROW_ROWS;

template <class T>
__attribute__((noinline)) void add_product(i64 rows, i64 columns, i64 depth, Strided<T> a, const T* b, T* c,
                                           i64 pitch) {
  product<NARROW_ROWS, NARROW_VECTORS>(
      rows, columns, depth, a, [=](i64 k) FAS_LAMBDA { return b + k * pitch; }, c, pitch, true);
}

// out[row, i] = the dot product of a row of tokens and row i of the weights
template <class T>
__attribute__((noinline)) void project(const T* tokens, i64 rows, const T* weights, i64 width, i64 dim, i64 pitch,
                                       T* out) {
  dot_products<T>(
      width, rows, dim, [=](i64 i) FAS_LAMBDA { return weights + i * pitch; },
      [=](i64 row) FAS_LAMBDA { return tokens + row * pitch; },
      [=](i64 i, i64 row, T value) FAS_LAMBDA { out[row * width + i] = value; });
}

template <class S> class Plan {
  using T = Computed<S>;
  using V = Vec<T>;
  static constexpr int L = LANES<T>;

 public:
  // Wide rows lie `pitch` apart and are zero past `dim`. Narrow ones are dense.
  struct Workspace {
    T *tokens, *unit, *activated, *slopes, *narrow, *projected;
  };

  explicit Plan(const Junction& j)
      : j(j), dim(j.dim), pitch(round_up(dim, L) + L), R(j.up_width), C(j.down_width), weights((R + C + 2) * pitch) {
    clear(weights.data(), (R + C + 2) * pitch);
    for (i64 d = 0; d < dim; ++d) {
      for (i64 r = 0; r < R; ++r) up()[r * pitch + d] = in(j.up_weight)[d * R + r];
      scale()[d] = j.scale ? in(j.scale)[d] : 1;
    }
    if (j.up_bias) convert(up_bias(), in(j.up_bias), dim);
    convert_rows(down(), pitch, in(j.down_weight), dim, C, dim);
  }

  i64 blocks() const { return ceil_div(j.batch * j.tokens, ROWS); }
  // Sums for the gradients: rows of up's transpose, its bias, down without the norm's affine terms, its bias.
  i64 sum_count() const { return (R + 1 + C) * pitch + round_up(C, L); }

  Workspace workspace(Arena& arena) const {
    const auto rows = [&](i64 size) { return arena.take<T>(ROWS * size); };
    return {rows(pitch), rows(pitch), rows(R), rows(R), rows(greater(R, C)), rows(C)};
  }

  void forward(i64 block, const Workspace& w) const {
    const i64 first = block * ROWS, rows = lesser(ROWS, j.batch * j.tokens - first), dim = this->dim;
    const T *scale = this->scale(), *bias = up_bias(), *norm_weight = in(j.norm_weight), *norm_bias = in(j.norm_bias);
    for (i64 i = 0; i < rows; ++i) {
      const T* residual = in(j.residual) + (first + i) * dim;
      const S* branch = stored(j.branch, first + i);
      T* x = w.tokens + i * pitch;
      for_vectors<T>(dim, [=](i64 d, i64 n) FAS_LAMBDA {
        const V base = load(residual + d, n) + load(bias + d);
        store(x + d, branch ? base + load(branch + d, n) * load(scale + d) : base);
      });
    }
    if (R) {
      activate(first, rows, w);
      add_product(rows, dim, R, Strided<T>{w.activated, R, 1}, up(), w.tokens, pitch);
    }
    T means[ROWS], inverses[ROWS];  // in loops of their own, so that one row's reduction overlaps the next
    for (i64 i = 0; i < rows; ++i) {
      T *x = w.tokens + i * pitch, *total = out(j.total) + (first + i) * dim;
      V sums{};
      for_vectors<T>(dim, [&](i64 d, i64 n) FAS_LAMBDA {
        store(total + d, load(x + d), n);
        sums += load(x + d);
      });
      means[i] = sum(sums) / T(dim);
    }
    for (i64 i = 0; i < rows; ++i) {
      const T *x = w.tokens + i * pitch, mean = means[i];
      V squares{};
      for_vectors<T>(dim, [&](i64 d, i64 n) FAS_LAMBDA {
        const V centred = n == L ? load(x + d) - mean : lanes_before<T>(n) ? load(x + d) - mean : V{};
        squares += centred * centred;
      });
      inverses[i] = T(1 / __builtin_sqrt(sum(squares) / double(dim) + j.eps));
    }
    for (i64 i = 0; i < rows; ++i) {
      T *x = w.tokens + i * pitch, mean = means[i], inverse = inverses[i];
      S *unit = stored(j.unit, first + i), *normed = stored(j.normed, first + i);
      for_vectors<T>(dim, [=](i64 d, i64 n) FAS_LAMBDA {
        const V value = (load(x + d) - mean) * inverse,
                affine = value * load(norm_weight + d, n) + load(norm_bias + d, n);
        if (unit) store(unit + d, value, n);
        store(normed + d, affine, n);
        store(x + d, affine);
      });
    }
    if (j.unit) convert(out(j.inverse_deviation) + first, inverses, rows);
    if (!C) return;
    project(w.tokens, rows, down(), C, dim, pitch, w.narrow);
    for (i64 i = 0; i < rows; ++i)
      for (i64 c = 0; c < C; ++c) w.narrow[i * C + c] += in(j.down_bias)[c];
    if (j.unit) convert(out(j.projected) + first * C, w.narrow, rows * C);
    for_vectors<T>(rows * C,
                   [&](i64 i, i64 n) FAS_LAMBDA { store(w.narrow + i, quick_gelu(load(w.narrow + i, n)).value); });
    for_parts(first, rows, j.next_prefix, j.next_patches, C,
              [&](T* part, i64 at, i64 count) { convert(part, w.narrow + at, count); });
  }

  void backward(i64 block, const Workspace& w, T* sums) const {
    const i64 first = block * ROWS, rows = lesser(ROWS, j.batch * j.tokens - first), dim = this->dim;
    const T *scale = this->scale(), *norm_weight = in(j.norm_weight);
    T *up_sums = sums, *bias_sums = sums + R * pitch, *down_sums = bias_sums + pitch;
    for (i64 i = 0; i < rows; ++i) {
      const S *unit = stored(j.unit, first + i), *grad = stored(j.grad_normed, first + i);
      T *to_unit = w.unit + i * pitch, *to_grad = w.tokens + i * pitch;
      for_vectors<T>(dim, [=](i64 d, i64 n) FAS_LAMBDA {
        store(to_unit + d, load(unit + d, n));
        store(to_grad + d, grad ? load(grad + d, n) : V{});
      });
    }
    if (C) {
      for_parts(first, rows, j.grad_next_prefix, j.grad_next_patches, C, [&](T* part, i64 at, i64 count) {
        part ? convert(w.projected + at, part, count) : clear(w.projected + at, count);
      });
      for_vectors<T>(rows * C, [&](i64 i, i64 n) FAS_LAMBDA {
        store(w.projected + i, load(w.projected + i, n) * quick_gelu(load(in(j.projected) + first * C + i, n)).slope);
      });
      add_product(rows, dim, C, Strided<T>{w.projected, C, 1}, down(), w.tokens, pitch);
      add_product(C, dim, rows, Strided<T>{w.projected, 1, C}, w.unit, down_sums, pitch);
      for (i64 i = 0; i < rows; ++i)
        for (i64 c = 0; c < C; ++c) down_sums[C * pitch + c] += w.projected[i * C + c];
    }
    T means[ROWS][2];
    for (i64 i = 0; i < rows; ++i) {
      const T *grad = w.tokens + i * pitch, *unit = w.unit + i * pitch;
      V totals[2] = {};
      for_vectors<T>(dim, [&](i64 d, i64 n) FAS_LAMBDA {
        const V value = load(grad + d) * load(norm_weight + d, n);
        totals[0] += value;
        totals[1] += value * load(unit + d);
      });
      sum_each<2>(totals);
      for (int k = 0; k < 2; ++k) means[i][k] = totals[0][k] / T(dim);
    }
    for (i64 i = 0; i < rows; ++i) {
      T *grad = w.tokens + i * pitch, *residual = out(j.grad_residual) + (first + i) * dim;
      const T *unit = w.unit + i * pitch, *later = j.grad_total ? in(j.grad_total) + (first + i) * dim : nullptr;
      const T mean = means[i][0], along = means[i][1], inverse = in(j.inverse_deviation)[first + i];
      S* branch = stored(j.grad_branch, first + i);
      for_vectors<T>(dim, [=](i64 d, i64 n) FAS_LAMBDA {
        const V own = (load(grad + d) * load(norm_weight + d, n) - mean - load(unit + d) * along) * inverse;
        const V value = later ? own + load(later + d, n) : own;
        store(residual + d, value, n);
        if (branch) store(branch + d, value * load(scale + d), n);
        store(grad + d, value);  // its padding meets only the weights' zeros
        store(bias_sums + d, load(bias_sums + d) + value);
      });
    }
    if (!R) return;
    activate(first, rows, w);
    add_product(R, dim, rows, Strided<T>{w.activated, 1, R}, w.tokens, up_sums, pitch);
    project(w.tokens, rows, up(), R, dim, pitch, w.narrow);
    for (i64 i = 0; i < rows * R; ++i) w.narrow[i] *= w.slopes[i];
    for_parts(first, rows, j.grad_prefix, j.grad_patches, R,
              [&](T* part, i64 at, i64 count) { convert(part, w.narrow + at, count); });
  }

  void write_gradients(const double* sums) const {
    T* to = out(j.grad_parameters);
    const double *down_sums = sums + (R + 1) * pitch, *bias_sums = down_sums + C * pitch;
    for (i64 d = 0; d < dim; ++d)
      for (i64 r = 0; r < R; ++r) *to++ = T(sums[r * pitch + d]);
    for (i64 d = 0; R && d < dim; ++d) *to++ = T(sums[R * pitch + d]);
    for (i64 c = 0; c < C; ++c)
      for (i64 d = 0; d < dim; ++d)
        *to++ = T(down_sums[c * pitch + d] * in(j.norm_weight)[d] + bias_sums[c] * in(j.norm_bias)[d]);
    for (i64 c = 0; c < C; ++c) *to++ = T(bias_sums[c]);
  }

 private:
  static const T* in(const void* data) { return static_cast<const T*>(data); }
  static T* out(void* data) { return static_cast<T*>(data); }
  S* stored(void* data, i64 row) const { return data ? static_cast<S*>(data) + row * dim : nullptr; }
  const S* stored(const void* data, i64 row) const { return stored(const_cast<void*>(data), row); }
  T* up() const { return weights.data(); }
  T* down() const { return up() + R * pitch; }
  T* up_bias() const { return down() + C * pitch; }
  T* scale() const { return up_bias() + pitch; }

  // Narrow tensors come in two parts, so that the patches form a dense map. Calls
  // body(place in a part, values so far, values) for each run of rows.
  template <class Body>
  void for_parts(i64 first, i64 rows, const void* prefix, const void* patches, i64 width, Body body) const {
    for (i64 i = 0, run; i < rows; i += run) {
      const i64 image = (first + i) / j.tokens, token = (first + i) % j.tokens, P = j.prefix_tokens;
      run = lesser(rows - i, (token < P ? P : j.tokens) - token);
      T* part = const_cast<T*>(in(token < P ? prefix : patches));
      const i64 row = token < P ? image * P + token : image * (j.tokens - P) + token - P;
      body(part ? part + row * width : nullptr, i * width, run * width);
    }
  }

  // The up-projection's input, after the activation and dropout, and its derivative.
  void activate(i64 first, i64 rows, const Workspace& w) const {
    for_parts(first, rows, j.prefix, j.patches, R,
              [&](T* part, i64 at, i64 count) { convert(w.activated + at, part, count); });
    const std::uint8_t* mask = j.mask ? j.mask + first * R : nullptr;
    const T mask_scale = T(j.mask_scale);
    for (i64 i = 0, count = rows * R; i < count; ++i) w.slopes[i] = mask ? mask[i] * mask_scale : 1;
    for_vectors<T>(rows * R, [&](i64 i, i64 n) FAS_LAMBDA {
      const auto result = quick_gelu(load(w.activated + i, n));
      store(w.activated + i, result.value * load(w.slopes + i, n));
      store(w.slopes + i, result.slope * load(w.slopes + i, n));
    });
  }

  const Junction j;
  const i64 dim, pitch, R, C;
  const Buffer<T> weights;
};

}  // namespace

void junction_forward(const Junction& j, i64 threads) {
  with_any_storage(j.dtype, [&](auto* type) {
    const Plan<std::remove_pointer_t<decltype(type)>> plan(j);
    parallel_for(
        plan.blocks(), threads, [&](Arena& arena) { return plan.workspace(arena); },
        [&](i64 block, const auto& workspace) { plan.forward(block, workspace); });
  });
}

void junction_backward(const Junction& j, i64 threads) {
  with_any_storage(j.dtype, [&](auto* type) {
    using S = std::remove_pointer_t<decltype(type)>;
    const Plan<S> plan(j);
    const Buffer<double> totals(plan.sum_count());
    parallel_sum<Computed<S>>(
        plan.blocks(), lesser<i64>(ceil_div(plan.blocks(), 8), 64), threads, plan.sum_count(), totals.data(),
        [&](Arena& arena) { return plan.workspace(arena); },
        [&](i64 block, const auto& workspace, auto* sums) { plan.backward(block, workspace, sums); });
    plan.write_gradients(totals.data());
  });
}

}  // namespace fas::FAS_ISA
