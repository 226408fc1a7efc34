// The bins of cdc_histogram and their 3 x 3 means, a row at a time.
//
// A row is a flat run of W x C x K values, so vectors are full for any C and K, and a pixel's
// neighbours lie C x K values to either side.
#pragma once

#include "../common/histogram.h"
#include "maps.h"
#include "parallel.h"

namespace fas::FAS_ISA {

template <class T> class SoftBins {
  using V = Vec<T>;
  using Indices = decltype(V{} < V{});
  static constexpr int L = LANES<T>;
  // Powers of two are cheaper than those of e. Wider widths make up for it, and the gradients are scaled back.
  static constexpr double LN_2 = 0.6931471805599453, WIDENING = 1.2011224087864498;  // 1 / sqrt(ln 2)

 public:
  struct Workspace {
    T *older, *newer;  // the last two rows of values
    T* columns;        // sums of three rows, between a pixel of zeros on either side
    T* repeated;       // a row of z with each value K times, and then its gradient
    T* recent;         // [2, period]: sums for the centres and the widths
    double* totals;    // the same. `recent` is emptied into it often, since long sums round more
  };

  SoftBins(const Histogram& h, bool gradient)
      : h(h),
        K(h.bins),
        pixel(h.outputs()),
        length(h.width * pixel),
        padded(round_up(length, L)),
        period(period_for(pixel, padded)),
        tables(2 * (period + L) + 2 * (padded + L)),
        centers(tables.data()),
        widths(centers + period + L),
        shares(widths + period + L) {
    for (i64 i = 0; i < pixel; ++i) {
      centers[i] = static_cast<const T*>(h.centers)[i];
      widths[i] = T(static_cast<const T*>(h.widths)[i] * WIDENING);
    }
    for (i64 i = pixel, from = 0; i < period; ++i, from = from + 1 < pixel ? from + 1 : 0) {
      centers[i] = centers[from];
      widths[i] = widths[from];
    }
    for (i64 row = 0; row < 2; ++row) {
      T* share = shares + row * (padded + L);
      const double per_row = (gradient ? LN_2 : 1) / window_span(row, h.height);
      const T inner = T(per_row / 3), outer = T(per_row / window_span(0, h.width));
      for (i64 i = 0; i < padded; i += L) store(share + i, splat(inner));
      for (i64 i = 0; i < pixel; ++i) share[i] = share[length - 1 - i] = outer;
    }
    for (int i = 0, channel = 0; K > 1 && channel < L; ++channel)
      for (int bin = 0; bin < K; ++bin, ++i) channel_of[i / L][i % L] = channel;
  }

  Workspace workspace(Arena& arena) const {
    const i64 margin = round_up(pixel, L);
    return {arena.take<T>(padded),
            arena.take<T>(padded),
            arena.take<T>(padded + 2 * margin + L) + margin,
            arena.take<T>(K > 1 ? padded + K * L + L : 0),
            arena.take<T>(2 * period),
            arena.take<double>(2 * period)};
  }

  // Writes the band's rows of y, for the maps from `image` on. z has a row more on each side where the map does.
  __attribute__((noinline)) void forward(const Maps<const T>& z, i64 image, const Band& band, Workspace w) const {
    for (i64 map = 0; map < band.count; ++map) {
      const auto add_row = [&](i64 row) FAS_LAMBDA {
        const T* values = repeat(z.row(map, row), w);
        for_periods([&](i64 start, i64 count) FAS_LAMBDA {
          const T *centers = this->centers, *widths = this->widths;
          add_values(w, start, count, [&](i64 i, i64) FAS_LAMBDA {
            return bin_value(load(values + start + i), load(centers + i), load(widths + i), PowerOfTwo());
          });
        });
      };
      const auto finish_row = [&](i64 row) FAS_LAMBDA {
        with_storage<T>(h.dtype, [&](auto* type) FAS_LAMBDA {
          auto* y = decltype(type)(h.y) + ((image + map) * h.height + row) * length;
          const T* share = shares_of(row);
          const i64 pixel = this->pixel;
          for_vectors<T>(length, [&](i64 i, i64 n) FAS_LAMBDA {
            store(y + i, window_sum(w.columns + i, pixel) * load(share + i), n);
          });
        });
      };
      slide_window(band, w, add_row, finish_row);
    }
  }

  void clear_sums(const Workspace& w) const {
    clear(w.recent, 2 * period);
    clear(w.totals, 2 * period);
  }

  // Replaces z by its gradient. Only the rows in `own` count towards the centres' and widths' gradients.
  __attribute__((noinline)) void backward(const Maps<T>& z, i64 image, const Band& own, Workspace w) const {
    int terms = 0;
    for (i64 map = 0; map < z.count; ++map) {
      const auto add_row = [&](i64 row) FAS_LAMBDA {
        with_storage<T>(h.dtype, [&](auto* type) FAS_LAMBDA {
          const auto* grad_y = decltype(type)(h.grad_y) + ((image + map) * h.height + row) * length;
          const T* share = shares_of(row);
          add_values(w, 0, length, [&](i64 i, i64 n) FAS_LAMBDA { return load(grad_y + i, n) * load(share + i); });
        });
      };
      const auto finish_row = [&](i64 row) FAS_LAMBDA {
        T* values = repeat(z.row(map, row), w);
        for_periods([&](i64 start, i64 count) FAS_LAMBDA {
          differentiate(values + start, w.columns + start, count, own.has(map, row) ? w.recent : nullptr);
          if (++terms % 32 == 0) carry(w);
        });
        if (K > 1) add_bins(values, z.row(map, row));
      };
      slide_window(z, w, add_row, finish_row);
    }
    carry(w);
  }

  // The gradients of the centres and then the widths, since `clear_sums`.
  void write_sums(const Workspace& w, T* sums) const {
    for (i64 i = 0; i < pixel; ++i) {
      double center = 0, width = 0;
      for (i64 at = i; at < period; at += pixel) center -= w.totals[at], width += w.totals[period + at];
      sums[i] = T(center);
      sums[pixel + i] = T(width * WIDENING);
    }
  }

 private:
  // After how many values, in whole vectors, the centres repeat. Long enough to be worth a loop.
  static i64 period_for(i64 pixel, i64 row) {
    i64 period = pixel;
    while (period % L || period < 16 * L) period *= 2;
    return lesser(period, row);
  }

  template <class Body> FAS_INLINE void for_periods(Body body) const {
    for (i64 start = 0; start < length; start += period) body(start, lesser(period, length - start));
  }

  // 1 / the cells in each window.
  FAS_INLINE const T* shares_of(i64 row) const { return shares + (0 < row && row + 1 < h.height ? padded + L : 0); }

  static FAS_INLINE V first_lanes(V v, i64 count) { return count < L ? (lanes_before<T>(count) ? v : V{}) : v; }

  static FAS_INLINE V window_sum(const T* columns, i64 pixel) {
    return load(columns - pixel) + load(columns) + load(columns + pixel);
  }

  // Calls finish_row for each row of the band, once add_row has put the sums of its three rows in w.columns.
  template <class Add, class Finish>
  FAS_INLINE void slide_window(const Band& band, Workspace& w, Add add_row, Finish finish_row) const {
    clear(w.older, padded);
    clear(w.newer, padded);
    clear(w.columns - round_up(pixel, L), pixel);
    clear(w.columns + padded, pixel);
    for (i64 row = greater<i64>(band.first - 1, 0); row <= band.last; ++row) {
      if (row < h.height)
        add_row(row);
      else
        add_values(w, 0, length, [](i64, i64) FAS_LAMBDA { return V{}; });
      T* const newest = w.older;
      w.older = w.newer;
      w.newer = newest;
      if (row > band.first) finish_row(row - 1);
    }
  }

  // Part of a new row, as value(i, lanes left). It takes the place of the oldest.
  template <class Value> static FAS_INLINE void add_values(const Workspace& w, i64 start, i64 count, Value value) {
    T *older = w.older + start, *newer = w.newer + start, *columns = w.columns + start;
    for_vectors<T>(count, [&](i64 i, i64 n) FAS_LAMBDA {
      const V newest = first_lanes(value(i, n), n);
      store(columns + i, load(older + i) + load(newer + i) + newest);
      store(older + i, newest);
    });
  }

  FAS_INLINE void differentiate(T* values, const T* columns, i64 count, T* sums) const {
    const T *centers = this->centers, *widths = this->widths;
    const i64 pixel = this->pixel, period = this->period;
    for_vectors<T>(count, [&](i64 i, i64 n) FAS_LAMBDA {
      const V grad = window_sum(columns + i, pixel);
      const auto g = bin_gradient(load(values + i), load(centers + i), load(widths + i), grad, PowerOfTwo());
      store(values + i, g.z);
      if (!sums) return;
      store(sums + i, load(sums + i) + first_lanes(g.z, n));
      store(sums + period + i, load(sums + period + i) + first_lanes(g.width, n));
    });
  }

  void carry(const Workspace& w) const {
    for (i64 i = 0; i < 2 * period; ++i) w.totals[i] += w.recent[i];
    clear(w.recent, 2 * period);
  }

  // A row with each channel once for each bin.
  template <class S> FAS_INLINE S* repeat(S* row, const Workspace& w) const {
    const i64 K = this->K, count = h.width * h.channels;
    if (K == 1) return row;
    T* to = w.repeated;
    for (i64 i = 0; i < count; i += L) {
      const V channels = load(row + i);
      for (i64 k = 0; k < K; ++k, to += L) store(to, permute(channels, channel_of[k]));
    }
    return w.repeated;
  }

  // The transpose of `repeat`. Overwrites `values`.
  void add_bins(T* values, T* row) const {
    const i64 count = h.width * h.channels;
    i64 bins = K;
    for (; bins % 2 == 0; bins /= 2) {
      T* to = bins == 2 ? row : values;
      for (i64 i = 0; i < count * bins / 2; i += L) {
        const V a = load(values + 2 * i), b = load(values + 2 * i + L);
        store(to + i, shuffle<EveryOther<0>>(a, b) + shuffle<EveryOther<1>>(a, b));
      }
    }
    if (bins == 1) return;
    // An odd number is left. Every lane sums that many neighbours, and those at a channel's start are kept.
    const Indices starts = lane_numbers<Element<Indices>>(std::make_index_sequence<L>()) * Element<Indices>(bins);
    for (i64 i = 0, kept = ceil_div(L, bins); i < count; i += kept) {
      V sums{};
      for (i64 k = 0; k < bins; ++k) sums += load(values + i * bins + k);
      store(row + i, permute(sums, starts));
    }
  }

  static constexpr int MAX_BINS = 16;

  const Histogram h;
  const i64 K, pixel, length, padded, period;
  const Buffer<T> tables;
  T *const centers, *const widths;  // of a period
  T* const shares;                  // of a row at the edge of the map, and then of one inside
  Indices channel_of[MAX_BINS];     // for each lane of the K vectors that L channels fill
};

}  // namespace fas::FAS_ISA
