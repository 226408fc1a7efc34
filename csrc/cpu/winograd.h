// A 3 x 3 convolution of channels-last maps by Winograd's F(2 x 2, 3 x 3): 16 products a tile, not 36.
//
// Along one axis, inputs d0..d3 and taps g0..g2 give two outputs:
//   v = (d0 - d2, d1 + d2, d2 - d1, d3 - d1)
//   u = (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
//   m = u v, summed over the input channels
//   y = (m0 + m1 + m2, m1 - m2 + m3)
// Applied to both axes, that makes 4 x 4 points. An output still depends on its own window alone.
#pragma once

#include "maps.h"
#include "parallel.h"

namespace fas::FAS_ISA {

// G is the number of channels in a vector; see Pixels.
template <class T, int G> class Winograd {
  using V = Vec<T>;
  using Lanes = Pixels<T, G>;
  static constexpr int L = LANES<T>, P = Lanes::P;
  static constexpr int TILES = 7;          // multiplied at once: two sums each fill 14 of 16 registers
  static constexpr int BLOCK = 2 * TILES;  // transformed at once

 public:
  // The first three are [point, vector of channels, tile of the block].
  struct Workspace {
    V *inputs, *products, *partners;
    T *zeros, *discarded;  // rows that stand in for those outside a band
    Upcoming* upcoming;    // two runs of memory, which the caller sets
  };

  // Reads and writes whole groups of G channels, so up to G values past a row unless G divides the channels.
  Winograd(i64 width, i64 channels) : width(width), C(channels), vectors(ceil_div(C, G)) {}

  i64 filter_vectors(int points = 16) const { return points * vectors * C; }

  Workspace workspace(Arena& arena, bool gradient) const {
    const auto points = [&](i64 count) { return arena.take<V>(count * vectors * BLOCK); };
    return {points(16),
            points(8),
            points(gradient ? 16 : 0),
            arena.take<T>(width * C + L),
            arena.take<T>(width * C + L),
            arena.take<Upcoming>(2)};
  }

  // Transforms weight(output, input, tap) into [point, vector of outputs, input].
  template <class Weight> void prepare(Weight weight, V* filter) const {
    const i64 point = vectors * C;
    for (i64 v = 0; v < vectors; ++v) {
      const i64 outputs = lesser<i64>(G, C - v * G);
      V* first = filter + v * C;
      for (i64 i = 0; i < C; ++i) {  // each tap's G values wait in the place of a point
        for (int tap = 0; tap < 9; ++tap) first[tap * point + i] = V{};
        for (i64 o = 0; o < outputs; ++o) {
          FAS_UNROLL
          for (int tap = 0; tap < 9; ++tap)
            reinterpret_cast<T*>(first + tap * point + i)[o] = weight(v * G + o, i, tap);
        }
      }
      for (i64 i = 0; i < C; ++i) transform_taps(first + i, point);
    }
  }

  void convolve(const V* filter, const Maps<const T>& in, const Maps<T>& out, const Workspace& w) const {
    for_blocks(filter, in, out, w, [](i64, i64) {});
  }

  // Also adds to `gradient`, which is laid out as the filter, the gradient of the sum of partner * out.
  void convolve(const V* filter, const Maps<const T>& in, const Maps<T>& out, const Workspace& w,
                const Maps<const T>& partner, V* gradient) const {
    for_blocks(filter, in, out, w, [&](i64 start, i64 count) {
      for_runs(out, start, count, [&](const Run& run) { transform_partners(run, partner, w); });
      add_gradient(count, w, gradient);
    });
  }

  // From the gradient of the 16 points to that of the 9 taps, by the transpose of `prepare`.
  void to_taps(const V* gradient, T* taps) const {
    const i64 point = vectors * C;
    const auto three = [](V u0, V u1, V u2, V u3) FAS_LAMBDA {
      const V mean = (u1 + u2) * T(0.5);
      return Line{u0 + mean, (u1 - u2) * T(0.5), mean + u3};
    };
    for (i64 i = 0; i < point; ++i) {
      const V* u = gradient + i;
      Line rows[4];
      FAS_UNROLL
      for (int a = 0; a < 4; ++a, u += 4 * point) rows[a] = three(u[0], u[point], u[2 * point], u[3 * point]);
      FAS_UNROLL
      for (int b = 0; b < 3; ++b) {
        const Line column = three(rows[0][b], rows[1][b], rows[2][b], rows[3][b]);
        FAS_UNROLL
        for (int a = 0; a < 3; ++a) store(taps + ((3 * a + b) * point + i) * L, column[a]);
      }
    }
  }

  // One weight's gradient, from what `to_taps` wrote.
  FAS_INLINE double tap_gradient(const double* taps, i64 output, i64 input, int tap) const {
    const double* pixels = taps + ((tap * vectors + output / G) * C + input) * L + output % G * P;
    double total = 0;
    for (int p = 0; p < P; ++p) total += pixels[p];
    return total;
  }

 private:
  struct Line {
    V at[4];
    FAS_INLINE V operator[](int i) const { return at[i]; }
  };

  // Neighbouring tiles in each of P strips. A strip is two rows of output.
  struct Run {
    i64 map[P], row[P];
    i64 column, count, slot;  // of the first tile in its rows; of tiles; of the first tile in the block
  };

  template <class Then>
  FAS_INLINE void for_blocks(const V* filter, const Maps<const T>& in, const Maps<T>& out, const Workspace& w,
                             Then then) const {
    clear(w.zeros, width * C + L);
    const i64 tiles = ceil_div(out.count * ceil_div(out.rows(), 2), P) * ceil_div(width, 2);
    for (i64 start = 0; start < tiles; start += BLOCK) {
      const i64 count = lesser<i64>(BLOCK, tiles - start);
      for_runs(out, start, count, [&](const Run& run) { transform_inputs(run, in, w); });
      multiply(filter, count, w);
      for_runs(out, start, count, [&](const Run& run) { transform_outputs(run, out, w); });
      then(start, count);
    }
  }

  template <class Body> FAS_INLINE void for_runs(const Band& out, i64 start, i64 count, Body body) const {
    const i64 across = ceil_div(width, 2), down = ceil_div(out.rows(), 2), strip = start / across * P;
    i64 map = strip / down, row = out.first + strip % down * 2, tile = start % across;
    Run run;
    for (run.slot = 0; run.slot < count; run.slot += run.count, tile = 0) {
      run.column = 2 * tile;
      run.count = lesser(count - run.slot, across - tile);
      for (int p = 0; p < P; ++p) {
        run.map[p] = map;
        run.row[p] = row;
        row += 2;
        if (row >= out.last) ++map, row = out.first;
      }
      body(run);
    }
  }

  // The rows that lie `below` the first of each strip.
  template <class S>
  static FAS_INLINE void find_rows(const Run& run, i64 below, const Maps<S>& maps, T* outside, S** rows) {
    FAS_UNROLL
    for (int p = 0; p < P; ++p)
      rows[p] = maps.has(run.map[p], run.row[p] + below) ? maps.row(run.map[p], run.row[p] + below) : outside;
  }

  static FAS_INLINE void transform_taps(V* at, i64 point) {
    const auto four = [](V g0, V g1, V g2)
                          FAS_LAMBDA { return Line{g0, (g0 + g2 + g1) * T(0.5), (g0 + g2 - g1) * T(0.5), g2}; };
    const auto tap = [&](int number) FAS_LAMBDA {
      const T* rows[P];
      for (int p = 0; p < P; ++p) rows[p] = reinterpret_cast<const T*>(at + number * point);
      return Lanes::gather(rows, 0);
    };
    Line columns[3];
    FAS_UNROLL
    for (int b = 0; b < 3; ++b) columns[b] = four(tap(b), tap(3 + b), tap(6 + b));
    FAS_UNROLL
    for (int a = 0; a < 4; ++a) {
      const Line row = four(columns[0][a], columns[1][a], columns[2][a]);
      FAS_UNROLL
      for (int b = 0; b < 4; ++b) at[(4 * a + b) * point] = row[b];
    }
  }

  static FAS_INLINE Line input_points(V d0, V d1, V d2, V d3) { return {d0 - d2, d1 + d2, d2 - d1, d3 - d1}; }

  // Points are the inner axis but one, so that a tile's 16 are at constant distances.
  static FAS_INLINE i64 place(i64 v, int point, int points = 16) { return (v * points + point) * BLOCK; }

  __attribute__((noinline)) void transform_inputs(const Run& run, const Maps<const T>& in, const Workspace& w) const {
    const i64 width = this->width, C = this->C, end = run.column + 2 * run.count;
    const T* rows[4][P];
    FAS_UNROLL
    for (int a = 0; a < 4; ++a) find_rows(run, a - 1, in, w.zeros, rows[a]);
    for (i64 v = 0; v < vectors; ++v) {
      const auto column = [&](i64 x) FAS_LAMBDA {
        if (x < 0 || x >= width) return Line{};
        const auto pixel = [&](int a) FAS_LAMBDA { return Lanes::gather(rows[a], x * C + v * G); };
        return input_points(pixel(0), pixel(1), pixel(2), pixel(3));
      };
      V* to = w.inputs + place(v, 0) + run.slot;
      Line d0 = column(run.column - 1), d1 = column(run.column);
      for (i64 x = run.column; x < end; x += 2, ++to) {
        const Line d2 = column(x + 1), d3 = column(x + 2);
        FAS_UNROLL
        for (int a = 0; a < 4; ++a) {
          const Line points = input_points(d0[a], d1[a], d2[a], d3[a]);
          FAS_UNROLL
          for (int b = 0; b < 4; ++b) to[place(0, 4 * a + b)] = points[b];
        }
        d0 = d2;
        d1 = d3;
      }
    }
  }

  __attribute__((noinline)) void multiply(const V* filter, i64 count, const Workspace& w) const {
    for (i64 slot = count; slot % TILES; ++slot)  // stray bits could be subnormal numbers, which are slow
      for (i64 point = 0; point < 16 * vectors; ++point) w.inputs[point * BLOCK + slot] = V{};
    for (int b = 0; b < 4; ++b) {
      i64 v = 0;
      if constexpr (REGISTERS >= 32 && P == 1)
        for (; v + 2 <= vectors; v += 2)
          for (i64 slot = 0; slot < count; slot += TILES) multiply_column<2>(filter, b, v, slot, w);
      for (; v < vectors; ++v)
        for (i64 slot = 0; slot < count; slot += TILES) multiply_column<1>(filter, b, v, slot, w);
    }
  }

  // Column b of the points, for N vectors of outputs from `v` on. The sums go straight on from m to y.
  template <int N> FAS_INLINE void multiply_column(const V* filter, int b, i64 v, i64 slot, const Workspace& w) const {
    V upper[TILES][N] = {}, lower[TILES][N] = {};
    const auto add_term = [&](V(&sums)[TILES][N], const V* u, const T* inputs) FAS_LAMBDA {
      V weights[N];
      FAS_UNROLL
      for (int n = 0; n < N; ++n) weights[n] = u[n * C];
      FAS_UNROLL
      for (int t = 0; t < TILES; ++t) {
        const V input = Lanes::repeated(inputs + t * L);
        FAS_UNROLL
        for (int n = 0; n < N; ++n) sums[t][n] += input * weights[n];
      }
    };
    const auto add_points = [&](int upper_point, int lower_point) FAS_LAMBDA {
      const V* u = filter + (upper_point * vectors + v) * C;
      const i64 apart = (lower_point - upper_point) * vectors * C;
      const T* inputs = reinterpret_cast<const T*>(w.inputs + place(0, upper_point) + slot);
      for (i64 left = C; left > 0; left -= G, inputs += place(1, 0) * L) {
        const T* end = inputs + lesser<i64>(left, G) * P;
        _Pragma("GCC unroll 1") for (const T* input = inputs; input < end; input += P, ++u) {
          add_term(upper, u, input);
          add_term(lower, u + apart, input + place(0, lower_point - upper_point) * L);
        }
      }
    };
    w.upcoming[0].fetch(sizeof upper);  // as much as this call stands for of a map
    add_points(4 + b, 8 + b);
    w.upcoming[1].fetch(sizeof upper);
    FAS_UNROLL
    for (int i = 0; i < TILES * N; ++i) {
      const V m1 = upper[i / N][i % N], m2 = lower[i / N][i % N];
      upper[i / N][i % N] = m1 + m2;
      lower[i / N][i % N] = m1 - m2;
    }
    add_points(b, 12 + b);
    V* to = w.products + place(v, b, 8) + slot;
    FAS_UNROLL
    for (int i = 0; i < TILES * N; ++i) {
      to[place(i % N, 0, 8) + i / N] = upper[i / N][i % N];
      to[place(i % N, 4, 8) + i / N] = lower[i / N][i % N];
    }
  }

  __attribute__((noinline)) void transform_outputs(const Run& run, const Maps<T>& out, const Workspace& w) const {
    const i64 width = this->width, C = this->C, end = run.column + 2 * run.count;
    T* rows[2][P];
    FAS_UNROLL
    for (int a = 0; a < 2; ++a) find_rows(run, a, out, w.discarded, rows[a]);
    for (i64 v = vectors - 1; v >= 0; --v) {  // the last may spill into the next pixel
      const V* from = w.products + place(v, 0, 8) + run.slot;
      for (i64 x = run.column; x < end; x += 2, ++from) {
        FAS_UNROLL
        for (int a = 0; a < 2; ++a) {
          const V* m = from + place(0, 4 * a);
          const V m0 = m[0], m1 = m[BLOCK], m2 = m[2 * BLOCK], m3 = m[3 * BLOCK];
          Lanes::scatter(rows[a], x * C + v * G, m1 + m2 + m0);
          if (x + 1 < width) Lanes::scatter(rows[a], (x + 1) * C + v * G, m1 - m2 + m3);
        }
      }
    }
  }

  // The transpose of the step from m to y.
  __attribute__((noinline)) void transform_partners(const Run& run, const Maps<const T>& partner,
                                                    const Workspace& w) const {
    const i64 width = this->width, C = this->C, end = run.column + 2 * run.count;
    const auto four = [](V y0, V y1) FAS_LAMBDA { return Line{y0, y0 + y1, y0 - y1, y1}; };
    const T* rows[2][P];
    FAS_UNROLL
    for (int a = 0; a < 2; ++a) find_rows(run, a, partner, w.zeros, rows[a]);
    for (i64 v = 0; v < vectors; ++v) {
      const auto column = [&](i64 x) FAS_LAMBDA {
        if (x >= width) return Line{};
        return four(Lanes::gather(rows[0], x * C + v * G), Lanes::gather(rows[1], x * C + v * G));
      };
      V* to = w.partners + place(v, 0) + run.slot;
      for (i64 x = run.column; x < end; x += 2, ++to) {
        const Line left = column(x), right = column(x + 1);
        FAS_UNROLL
        for (int a = 0; a < 4; ++a) {
          const Line points = four(left[a], right[a]);
          FAS_UNROLL
          for (int b = 0; b < 4; ++b) to[place(0, 4 * a + b)] = points[b];
        }
      }
    }
  }

  __attribute__((noinline)) void add_gradient(i64 count, const Workspace& w, V* gradient) const {
    for (int point = 0; point < 16; ++point) {
      for (i64 v = 0; v < vectors; ++v, gradient += C) {
        const V* partners = w.partners + place(v, point);
        for (i64 input = 0; input < C; input += G) {
          const T* inputs = reinterpret_cast<const T*>(w.inputs + place(input / G, point));
          V sums[G] = {};
          _Pragma("GCC unroll 1") for (i64 t = 0; t < count; ++t) {
            FAS_UNROLL
            for (int i = 0; i < G; ++i) sums[i] += Lanes::repeated(inputs + t * L + i * P) * partners[t];
          }
          FAS_UNROLL
          for (int i = 0; i < G; ++i)
            if (input + i < C) gradient[input + i] += sums[i];
        }
      }
    }
  }

  const i64 width, C, vectors;
};

}  // namespace fas::FAS_ISA
