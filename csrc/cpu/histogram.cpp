// cdc_histogram on the CPU.
//
// A task is a band of rows of one map, small enough to stay in cache; the paper's maps are one band.
// Each channel becomes a flat plane whose rows end in one zero. A tap is then a fixed offset, a vector
// runs on across rows, and the convolution is a matrix product over shifted planes.
#include "../common/histogram.h"

#include "matmul.h"
#include "parallel.h"
#include "transpose.h"

namespace fas::FAS_ISA {
namespace {

constexpr i64 BAND_BYTES = 512 << 10;

// Rows [first, last) are this task's to write. Its planes start at row `top`, and cover one more row
// on each side where the map has one.
struct Band {
  i64 image, first, last, top, bottom;
};

template <class T> class Plan {
 public:
  static constexpr int L = LANES<T>;
  using V = Vec<T>;

  struct Workspace {
    T *rows, *x, *z, *bins, *pooled;
  };

  explicit Plan(const Histogram& h)
      : h(h),
        C(h.channels),
        K(h.bins),
        pitch(h.width + 1),
        band_rows(lesser(h.height, greater<i64>(8, BAND_BYTES / (sizeof(T) * pitch * C * (2 + 3 * K))))),
        bands(ceil_div(h.height, band_rows)),
        margin(round_up(pitch + 1, L) + L),
        // An odd number of vectors, so that the planes fall into different cache sets.
        plane((ceil_div(lesser(h.height, band_rows + 2) * pitch + 2 * margin, L) | 1) * L),
        weights(2 * h.weight_count()),
        offsets(9 * C),
        shares(h.height * pitch + 2 * margin) {
    const T* weight = static_cast<const T*>(h.weight);
    for (i64 o = 0; o < C; ++o) {
      for (int tap = 0; tap < 9; ++tap) offsets[o * 9 + tap] = o * plane + (tap / 3 - 1) * pitch + tap % 3 - 1;
      for (i64 i = 0; i < C; ++i) {
        FAS_UNROLL
        for (int tap = 0; tap < 9; ++tap) {
          const T value = folded_weight(weight + (o * C + i) * 9, tap, T(h.theta));
          weights[(i * 9 + tap) * C + o] = value;
          weights[h.weight_count() + (o * 9 + 8 - tap) * C + i] = value;
        }
      }
    }
    clear(shares.data(), h.height * pitch + 2 * margin);
    for (i64 row = 0; row < h.height; ++row)
      for (i64 column = 0; column < h.width; ++column)
        shares[margin + row * pitch + column] = T(1) / T(window_span(row, h.height) * window_span(column, h.width));
  }

  i64 tasks() const { return h.batch * bands; }
  double operations() const { return double(h.batch * h.height * h.width) * C * (9 * C + 30 * K); }

  Workspace workspace(Arena& arena) const {
    const auto planes = [&](i64 count) { return arena.take<T>(count * plane) + margin; };
    return {arena.take<T>(plane * C * K), planes(C), planes(C), planes(C * K), planes(C * K)};
  }

  void forward(i64 task, const Workspace& w) const {
    const Band b = band(task);
    const i64 size = extent(b);
    const T* share = shares.data() + margin + b.top * pitch;
    read_planes(h.x, C, b, w.rows, w.x);
    convolve(weights.data(), w.x, size, w.z);
    for (i64 bin = 0; bin < C * K; ++bin) {
      const T center = centers()[bin], width = widths()[bin], *z = w.z + bin / K * plane;
      T* values = w.bins + bin * plane;
      clear_margins(values, size);
      for (i64 p = 0; p < size; p += L)
        store(values + p, load(share + p) > 0 ? bin_value(load(z + p), center, width, Exp()) : V{});
    }
    for (i64 bin = 0; bin < C * K; ++bin) {
      T* pooled = w.pooled + bin * plane;
      window_sums(w.bins + bin * plane, size,
                  [&](i64 p, V total) FAS_LAMBDA { store(pooled + p, total * load(share + p)); });
    }
    write_planes(w.pooled, C * K, b, w.rows, h.y);
  }

  // Adds the parameters' gradients to `sums`. The forward pass is recomputed: that beats reading it back.
  void backward(i64 task, const Workspace& w, T* sums) const {
    const Band b = band(task);
    const i64 size = extent(b), own_start = (b.first - b.top) * pitch, own_end = (b.last - b.top) * pitch;
    const T* share = shares.data() + margin + b.top * pitch;
    read_planes(h.x, C, b, w.rows, w.x);
    read_planes(h.grad_y, C * K, b, w.rows, w.bins);
    for (i64 bin = 0; bin < C * K; ++bin) {
      T* grad = w.bins + bin * plane;
      for (i64 p = -margin + L; p < size + margin - L; p += L) store(grad + p, load(grad + p) * load(share + p));
    }
    convolve(weights.data(), w.x, size, w.z);

    T* grad_z = w.pooled;
    for (i64 bin = 0; bin < C * K; ++bin) {
      const T center = centers()[bin], width = widths()[bin], *z = w.z + bin / K * plane;
      T* to = grad_z + bin / K * plane;
      const bool add = bin % K, whole = bands == 1;
      V recent[2] = {}, totals[2] = {};  // of the centre and the width; two levels round less than one
      const auto carry = [&]() FAS_LAMBDA {
        for (int i = 0; i < 2; ++i) totals[i] += recent[i], recent[i] = V{};
      };
      if (!add) clear_margins(to, size);
      window_sums(w.bins + bin * plane, size, [&](i64 p, V grad) FAS_LAMBDA {
        const auto g = bin_gradient(load(z + p), center, width, load(share + p) > 0 ? grad : V{}, Exp());
        store(to + p, add ? load(to + p) + g.z : g.z);
        if (whole) {
          recent[0] -= g.z;
          recent[1] += g.width;
        } else {
          const auto own = lanes_before<T>(own_end - p) & ~lanes_before<T>(own_start - p);
          recent[0] -= own ? g.z : V{};
          recent[1] += own ? g.width : V{};
        }
        if (p % (64 * L) == 0) carry();
      });
      carry();
      sum_each<2>(totals);
      sums[h.weight_count() + bin] += totals[0][0];
      sums[h.weight_count() + C * K + bin] += totals[0][1];
    }
    convolve(weights.data() + h.weight_count(), grad_z, size, w.z);
    write_planes(w.z, C, b, w.rows, h.grad_x);

    if (bands > 1)  // the rows after this band's own are counted by the next band
      for (i64 o = 0; o < C; ++o) clear(grad_z + o * plane + own_end, L);
    const T *left = grad_z + own_start, *right = w.x + own_start;
    const i64 *offset = offsets.data(), stride = plane, taps = 9 * C;
    dot_products<T>(
        C, taps, own_end - own_start, [=](i64 o) FAS_LAMBDA { return left + o * stride; },
        [=](i64 k) FAS_LAMBDA { return right + offset[k]; },
        [=](i64 o, i64 k, T value) FAS_LAMBDA { sums[o * taps + k] += value; });
  }

 private:
  const T* centers() const { return static_cast<const T*>(h.centers); }
  const T* widths() const { return static_cast<const T*>(h.widths); }
  i64 extent(const Band& b) const { return round_up((b.bottom - b.top) * pitch, L); }

  Band band(i64 task) const {
    const i64 first = task % bands * band_rows, last = lesser(first + band_rows, h.height);
    return {task / bands, first, last, greater<i64>(first - 1, 0), lesser(last + 1, h.height)};
  }

  // Compiles a second copy of body for the paper's eight channels, with the tests on their count folded.
  template <class Body> static FAS_INLINE void with_usual(i64 channels, Body body) {
    channels == 8 ? body(8) : body(channels);
  }

  FAS_INLINE void clear_margins(T* values, i64 size) const {
    clear(values - margin, margin);
    clear(values + size, margin);
  }

  // The band and one more row on each side, as planes that are zero everywhere else.
  void read_planes(const void* map, i64 channels, const Band& b, T* rows, T* planes) const {
    const i64 from = greater<i64>(b.top - 1, 0), to = lesser(b.bottom + 1, h.height);
    const i64 lead = (b.top - from) * pitch, start = -round_up(lead, L), end = round_up((to - b.top) * pitch, L);
    const i64 row_size = h.width * channels, step = pitch * channels, stride = plane;
    T* first = rows + (-start - lead) * channels;
    clear(rows, first - rows);
    for (i64 row = 0; row < to - from; ++row) clear(first + row * step + row_size, channels);
    clear(first + (to - from) * step, (end + lead) * channels - (to - from) * step);
    Stored<T>{map, h.dtype, row_size}.get((b.image * h.height + from) * row_size, first, step, to - from, row_size);
    with_usual(channels, [&](i64 count) FAS_LAMBDA {
      for (i64 p = start; p < end; p += L)
        rows_to_vectors(rows + (p - start) * count, count, count, planes + p, stride);
    });
    const i64 before = margin + start, after = extent(b) + margin - end;
    for (i64 c = 0; c < channels; ++c) {
      clear(planes + c * stride + start - before, before);
      clear(planes + c * stride + end, after);
    }
  }

  void write_planes(const T* planes, i64 channels, const Band& b, T* rows, void* map) const {
    const i64 row_size = h.width * channels, step = pitch * channels, stride = plane, size = (b.last - b.first) * pitch;
    planes += (b.first - b.top) * pitch;
    with_usual(channels, [&](i64 count) FAS_LAMBDA {
      for (i64 p = 0; p < size; p += L) vectors_to_rows(planes + p, stride, count, rows + p * count);
    });
    Stored<T>{map, h.dtype, row_size}.put((b.image * h.height + b.first) * row_size, rows, step, b.last - b.first,
                                          row_size);
  }

  __attribute__((noinline)) void convolve(const T* taps, const T* planes, i64 size, T* out) const {
    constexpr i64 DEPTH = 144;  // sixteen channels at a time: short sums round less
    for (i64 start = 0; start < 9 * C; start += DEPTH) {
      const i64* offset = offsets.data() + start;
      product<NARROW_ROWS, NARROW_VECTORS>(
          C, size, lesser(DEPTH, 9 * C - start), Strided<T>{taps + start * C, 1, C},
          [=](i64 k) FAS_LAMBDA { return planes + offset[k]; }, out, plane, start > 0);
    }
  }

  // take(p, the sums over the 3 x 3 windows at p onwards)
  template <class Take> FAS_INLINE void window_sums(const T* values, i64 size, Take take) const {
    const T *above = values - pitch, *below = values + pitch;
    const auto columns = [=](i64 p) FAS_LAMBDA { return load(above + p) + load(values + p) + load(below + p); };
    V before = columns(-L), here = columns(0);
    for (i64 p = 0; p < size; p += L) {
      const V after = columns(p + L);
      take(p, shuffle<OneEarlier>(before, here) + here + shuffle<OneLater>(here, after));
      before = here;
      here = after;
    }
  }

  const Histogram h;
  const i64 C, K, pitch, band_rows, bands, margin, plane;
  const Buffer<T> weights;    // folded, as [input, tap, output]; then flipped and transposed, for x's gradient
  const Buffer<i64> offsets;  // of each input and tap, from a position in the first plane
  const Buffer<T> shares;     // a plane of the whole map: 1 / the cells in each window, and zero outside
};

template <class T> void forward(const Histogram& h, i64 threads) {
  const Plan<T> plan(h);
  parallel_for(
      plan.tasks(), threads_for(threads, plan.operations()), [&](Arena& arena) { return plan.workspace(arena); },
      [&](i64 task, const auto& workspace) { plan.forward(task, workspace); });
}

template <class T> void backward(const Histogram& h, i64 threads) {
  const Plan<T> plan(h);
  const i64 count = h.parameter_count();
  const Buffer<double> totals(count);
  parallel_sum<T>(
      plan.tasks(), lesser<i64>(plan.tasks(), 64), threads_for(threads, 3 * plan.operations()), count, totals.data(),
      [&](Arena& arena) { return plan.workspace(arena); },
      [&](i64 task, const auto& workspace, T* sums) { plan.backward(task, workspace, sums); });
  for (i64 i = 0; i < count; ++i) write_parameter_gradient<T>(h, i, [&](i64 column) { return totals[column]; });
}

}  // namespace

void histogram_forward(const Histogram& h, i64 threads) {
  h.dtype == DType::f64 ? forward<double>(h, threads) : forward<float>(h, threads);
}

void histogram_backward(const Histogram& h, i64 threads) {
  h.dtype == DType::f64 ? backward<double>(h, threads) : backward<float>(h, threads);
}

}  // namespace fas::FAS_ISA
