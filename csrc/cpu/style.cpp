// style_loss on the CPU, in either space of common/style.h.
//
// The products are this package's own and not BLAS's: they compute half of each symmetric matrix, read
// 16-bit tokens directly, and run at full width on processors where MKL does not.
#include "../common/style.h"

#include "matmul.h"
#include "parallel.h"
#include "transpose.h"

namespace fas::FAS_ISA {
namespace {

constexpr i64 PANEL = 64;               // columns that are packed together
constexpr i64 CHUNK_BYTES = 512 << 10;  // of tokens packed at a time, for each thread
constexpr i64 FEW_TOKENS = 16;          // under a map of 4 x 4
constexpr i64 BLOCK_ROWS = 240;         // at most, in one task of the backward pass

template <class T> class Plan {
 public:
  static constexpr int L = LANES<T>;
  using V = Vec<T>;

  Plan(const Style& s, i64 threads)
      : s(s),
        tokens{s.tokens, s.dtype, s.channels},
        side(s.side()),
        depth(s.token_space ? s.channels : s.length),
        panels(ceil_div(side, PANEL)),
        pitch(lesser(PANEL, round_up(side, L))),
        threads(threads_for(threads, double(s.samples * s.grams()) * side * pitch * panels * depth)) {}

  void forward() const {
    const i64 packed_size = s.grams() * panels * depth * pitch, gram_size = s.grams() * side * side;
    const i64 chunk = lesser(s.samples, greater<i64>(1, threads * CHUNK_BYTES / (packed_size * sizeof(T))));
    const i64 tiles = panels * (panels + 1) / 2, strips = ceil_div(s.token_space ? s.length : side, 16);
    const Buffer<T> packed(chunk * packed_size), unsaved(s.coefficients ? 0 : chunk * gram_size);
    const Buffer<double> losses(s.samples * strips);
    for (i64 first = 0; first < s.samples; first += chunk) {
      const i64 count = lesser(chunk, s.samples - first);
      T* grams = s.coefficients ? static_cast<T*>(s.coefficients) + first * gram_size : unsaved.data();
      parallel_for(
          count * s.grams() * panels, threads,
          [&](Arena& arena) { return arena.take<T>(s.token_space ? L * depth : 0); },
          [&](i64 task, T* rows) {
            pack(first * s.grams() + task / panels, task % panels, rows, packed.data() + task * depth * pitch);
          });
      parallel_for(
          count * s.grams() * tiles, threads, [&](Arena& arena) { return arena.take<T>(2 * PANEL * PANEL); },
          [&](i64 task, T* tile) {
            const i64 gram = task / tiles;
            gram_tile(packed.data() + gram * panels * depth * pitch, task % tiles, tile, grams + gram * side * side);
          });
      parallel_for(count * strips, threads, [&](i64 task) {
        losses[first * strips + task] = to_coefficients(grams + task / strips * gram_size, task % strips * 16, 16);
      });
    }
    double total;
    add_rows(losses.data(), s.samples * strips, 1, &total);
    *static_cast<T*>(s.loss) = total < 0 ? 0 : T(total * s.loss_scale());
  }

  void backward() const {
    const i64 rows = s.token_space ? side : s.length, blocks = ceil_div(rows, BLOCK_ROWS);
    const i64 block_rows = round_up(ceil_div(rows, blocks), 6), row_tasks = s.samples * s.grams() * blocks;
    const i64 column_panels = ceil_div(s.channels, PANEL), width = lesser(PANEL, round_up(s.channels, L));
    const i64 splits = lesser(column_panels, ceil_div(4 * threads, row_tasks));
    const T scale = T(*static_cast<const T*>(s.grad_loss) * s.gradient_scale());
    const Stored<T> gradient{s.grad_tokens, s.dtype, s.channels};
    struct Workspace {
      T *left, *right, *out;
    };
    const auto make = [&](Arena& arena) {
      return Workspace{arena.take<T>(s.token_space ? 0 : block_rows * (side + L)), arena.take<T>(side * width),
                       arena.take<T>(block_rows * width)};
    };
    parallel_for(row_tasks * splits, threads, make, [&](i64 task, const Workspace& w) {
      const i64 split = task % splits, top = task / splits % blocks * block_rows, gram = task / splits / blocks;
      const i64 sample = gram / s.grams(), first_row = gram % s.grams() * s.length + top,
                count = lesser(block_rows, rows - top);
      const T* coefficients = static_cast<const T*>(s.coefficients) + gram * side * side;
      Strided<T> left{coefficients + top * side, side, 1};
      if (!s.token_space) {
        left = {w.left, side > PANEL ? side + L : side, 1};  // long rows of a power of two would share cache sets
        tokens.get(s.row_offset(sample, first_row), w.left, left.row, count, side);
      }
      for (i64 panel = column_panels * split / splits; panel < column_panels * (split + 1) / splits; ++panel) {
        const i64 column = panel * PANEL, columns = lesser(PANEL, s.channels - column);
        if (columns % L) clear(w.right, side * width);
        if (s.token_space) {
          for_runs(sample, 0, side,
                   [&](i64 k, i64 at, i64 run) { tokens.get(at + column, w.right + k * width, width, run, columns); });
          for (i64 k = side - 1; k >= s.length; --k)
            subtract(w.right + k * width, w.right + k % s.length * width, columns);
        } else {
          convert_rows(w.right, width, coefficients + column, side, side, columns);
        }
        matmul(count, columns, side, left, w.right, width, w.out, width);
        for (i64 i = 0; i < count * width; i += L) store(w.out + i, load(w.out + i) * scale);
        for_runs(sample, first_row, count,
                 [&](i64 i, i64 at, i64 run) { gradient.put(at + column, w.out + i * width, width, run, columns); });
      }
    });
  }

 private:
  // Splits a sample's rows where the domain changes: body(rows so far, offset in the tokens, rows).
  template <class Body> FAS_INLINE void for_runs(i64 sample, i64 first, i64 count, Body body) const {
    for (i64 i = 0, run; i < count; i += run) {
      run = lesser(count - i, s.length - (first + i) % s.length);
      body(i, s.row_offset(sample, first + i), run);
    }
  }

  static FAS_INLINE void subtract(T* from, const T* values, i64 count) {
    for_vectors<T>(count,
                   [&](i64 i, i64 n) FAS_LAMBDA { store(from + i, load(from + i, n) - load(values + i, n), n); });
  }

  // One panel, as [depth, pitch], of the matrix whose columns' dot products are the Gram matrix.
  void pack(i64 gram, i64 panel, T* rows, T* to) const {
    const i64 sample = gram / s.grams(), start = panel * PANEL, count = lesser(PANEL, side - start);
    if (!s.token_space) {
      if (count % L) clear(to, depth * pitch);
      return tokens.get(s.row_offset(sample, gram % s.grams() * s.length) + start, to, pitch, depth, count);
    }
    for (i64 group = 0; group < count; group += L) {
      for (i64 i = 0; i < L; ++i) {
        const i64 row = start + group + i;
        T* values = rows + i * depth;
        if (row >= side) {
          clear(values, depth);
          continue;
        }
        with_storage<T>(s.dtype, [&](auto* type) FAS_LAMBDA {
          const auto* own = decltype(type)(s.tokens) + s.row_offset(sample, row);
          const auto* base = decltype(type)(s.tokens) + s.row_offset(sample, row % s.length);
          for_vectors<T>(depth, [&](i64 c, i64 n) FAS_LAMBDA {
            store(values + c, own == base ? load(own + c, n) : load(own + c, n) - load(base + c, n));
          });
        });
      }
      rows_to_vectors(rows, depth, depth, to + group, pitch);
    }
  }

  // Tile `index` of the lower triangle, and its mirror image.
  void gram_tile(const T* packed, i64 index, T* tile, T* gram) const {
    i64 down = 0;
    while (index > down) index -= ++down;
    const i64 top = down * PANEL, left = index * PANEL, rows = lesser(PANEL, side - top),
              columns = lesser(PANEL, side - left);
    const T *a = packed + down * depth * pitch, *b = packed + index * depth * pitch;
    if (s.token_space && s.length < FEW_TOKENS) {
      multiply_in_double(rows, columns, a, b, tile);
    } else {
      matmul(rows, columns, depth, Strided<T>{a, 1, pitch}, b, pitch, tile, pitch);
    }
    const T scale = T(s.gram_scale());
    for (i64 i = 0; i < rows; ++i) {
      for (i64 j = 0; j < columns; j += L) store(tile + i * pitch + j, load(tile + i * pitch + j) * scale);
      convert(gram + (top + i) * side + left, tile + i * pitch, columns);
    }
    if (top == left) return;
    T* mirror = tile + PANEL * PANEL;
    for (i64 i = 0; i < rows; i += L) rows_to_vectors(tile + i * pitch, pitch, columns, mirror + i, pitch);
    for (i64 j = 0; j < columns; ++j) convert(gram + (left + j) * side + top, mirror + j * pitch, rows);
  }

  // a^T b of two panels. The equations sum over tokens, so with few they round less than fp32 sums over channels do.
  void multiply_in_double(i64 rows, i64 columns, const T* a, const T* b, T* tile) const {
    const i64 width = round_up(columns, L);
    for (i64 i = 0; i < rows; ++i) {
      double sums[PANEL] = {};
      for (i64 k = 0; k < depth; ++k)
        for (i64 j = 0; j < width; ++j) sums[j] += double(a[k * pitch + i]) * b[k * pitch + j];
      for (i64 j = 0; j < width; ++j) tile[i * pitch + j] = T(sums[j]);
    }
  }

  // Turns some rows of one sample's Gram matrices into coefficients, and returns their share of the loss.
  double to_coefficients(T* grams, i64 first, i64 count) const {
    const i64 size = s.token_space ? s.length : side, side = this->side;
    double loss = 0;
    for (i64 row = first; row < lesser(first + count, size); ++row) {
      V part{};
      for_vectors<T>(size, [&](i64 column, i64 n) FAS_LAMBDA {
        T* at = grams + row * side + column;
        if (s.token_space) {
          part += token_coefficients<T>(
              s.domains, [=](i64 a, i64 b) FAS_LAMBDA { return load(at + (a * side + b) * size, n); },
              [=](i64 a, i64 b, V value) FAS_LAMBDA { store(at + (a * side + b) * size, value, n); });
        } else {
          part += channel_coefficients<T>(
              s.domains, [=](i64 d) FAS_LAMBDA { return load(at + d * side * side, n); },
              [=](i64 d, V value) FAS_LAMBDA { store(at + d * side * side, value, n); });
        }
      });
      loss += sum(part);
    }
    return loss;
  }

  const Style s;
  const Stored<T> tokens;
  const i64 side, depth, panels, pitch, threads;
};

}  // namespace

void style_forward(const Style& s, i64 threads) {
  s.dtype == DType::f64 ? Plan<double>(s, threads).forward() : Plan<float>(s, threads).forward();
}

void style_backward(const Style& s, i64 threads) {
  s.dtype == DType::f64 ? Plan<double>(s, threads).backward() : Plan<float>(s, threads).backward();
}

}  // namespace fas::FAS_ISA
