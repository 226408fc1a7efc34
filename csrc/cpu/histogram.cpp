// cdc_histogram on the CPU.
//
// A task is a few small maps, or a band of rows of a large one, so that z never leaves the cache.
// Channels stay last throughout: winograd.h convolves, and soft_bins.h does the rest.
#include "../common/histogram.h"

#include "soft_bins.h"
#include "winograd.h"

namespace fas::FAS_ISA {
namespace {

constexpr i64 TASK_BYTES = 16 << 10;    // of z, up to which small maps share a task
constexpr i64 BAND_BYTES = 128 << 10;   // of z, from which a map is split
constexpr i64 MIN_BAND_ROWS = 16;       // since each band computes two rows of its neighbours again
constexpr i64 CACHED_VALUES = 1 << 17;  // of x, below which fetching ahead costs more than it gains
constexpr i64 MAX_GROUPS = 64;          // of tasks, each with its own sums for the parameters' gradients

// The rows in each of the fewest bands of about `most` rows: an even number, as the convolution's tiles have two.
i64 even_share(i64 rows, i64 most) { return round_up(ceil_div(rows, ceil_div(rows, most)), 2); }

template <class T, int G> class Plan {
  using V = Vec<T>;
  using Convolution = Winograd<T, G>;
  static constexpr int L = LANES<T>;

 public:
  Plan(const Histogram& h, bool gradient)
      : h(h),
        gradient(gradient),
        C(h.channels),
        row_size(h.width * C),
        pitch(round_up(row_size, L) + L),
        band_rows(even_share(h.height, greater<i64>(MIN_BAND_ROWS, BAND_BYTES / (sizeof(T) * row_size)))),
        bands(ceil_div(h.height, band_rows)),
        task_maps(lesser(h.batch, greater<i64>(1, TASK_BYTES / (sizeof(T) * row_size * h.height)))),
        tasks(ceil_div(h.batch, task_maps) * bands),
        in_place(C % G == 0 && !is_half()),
        convolution(h.width, C),
        bins(h, gradient),
        filter(convolution.filter_vectors()),
        transposed_filter(gradient ? convolution.filter_vectors() : 0) {
    const auto weight = [&](i64 output, i64 input, int tap) FAS_LAMBDA {
      return folded_weight(static_cast<const T*>(h.weight) + (output * C + input) * 9, tap, T(h.theta));
    };
    const auto transposed = [&](i64 output, i64 input, int tap) FAS_LAMBDA { return weight(input, output, 8 - tap); };
    convolution.prepare(weight, filter.data());
    if (gradient) convolution.prepare(transposed, transposed_filter.data());
  }

  void forward(i64 threads) const {
    parallel_for(
        tasks, threads_for(threads, operations()), [&](Arena& arena) { return workspace(arena); },
        [&](i64 index, const Workspace& w) {
          const Task t = task(index);
          fetch_meanwhile(w, part(h.y, t, h.bins), part(h.x, task(index + 1), 1));
          bins.forward(convolve(t, read_x(t, w), w), t.image, t.band, w.bins);
        });
  }

  // The forward pass is recomputed, so that nothing but the inputs is kept for it.
  void backward(i64 threads) const {
    const i64 groups = lesser(tasks, MAX_GROUPS), taps = convolution.filter_vectors(9) * L;
    const Buffer<double> totals(taps + 2 * h.outputs());
    parallel_sum<T>(
        groups, groups, threads_for(threads, 3 * operations()), taps + 2 * h.outputs(), totals.data(),
        [&](Arena& arena) { return workspace(arena); },
        [&](i64 group, const Workspace& w, T* sums) {
          std::memset(w.grad_filter, 0, convolution.filter_vectors() * sizeof(V));
          bins.clear_sums(w.bins);
          for (i64 i = tasks * group / groups; i < tasks * (group + 1) / groups; ++i)
            differentiate(task(i), task(i + 1), w);
          convolution.to_taps(w.grad_filter, sums);
          bins.write_sums(w.bins, sums + taps);
        });
    write_gradients(totals.data(), totals.data() + taps);
  }

 private:
  struct Workspace {
    typename Convolution::Workspace convolution;
    typename SoftBins<T>::Workspace bins;
    T *z, *x, *grad_x;  // the last two only where the tensors cannot be used in place
    V* grad_filter;
  };

  struct Task {
    i64 image;  // the first
    Band band;  // that it writes
  };

  bool is_half() const { return h.dtype == DType::bf16 || h.dtype == DType::f16; }
  double operations() const { return double(h.batch * h.height * row_size) * (4 * C + 20 * h.bins); }

  Workspace workspace(Arena& arena) const {
    const i64 size = task_maps * lesser(h.height, band_rows + 4) * pitch;
    return {convolution.workspace(arena, gradient),
            bins.workspace(arena),
            arena.take<T>(size),
            arena.take<T>(in_place ? 0 : size),
            arena.take<T>(in_place || !gradient ? 0 : size),
            arena.take<V>(gradient ? convolution.filter_vectors() : 0)};
  }

  Task task(i64 index) const {
    const i64 image = index / bands * task_maps, first = index % bands * band_rows;
    return {image, {lesser(task_maps, h.batch - image), first, lesser(first + band_rows, h.height)}};
  }

  Band widened(const Band& band, i64 rows) const {
    return {band.count, greater<i64>(band.first - rows, 0), lesser(band.last + rows, h.height)};
  }

  i64 offset(const Task& t, const Band& band) const { return (t.image * h.height + band.first) * row_size; }

  // The task's own part of a tensor with `bins` values for each channel. Empty past the last task.
  Upcoming part(const void* tensor, const Task& t, i64 bins) const {
    if (t.image >= h.batch || h.batch * h.height * row_size < CACHED_VALUES) return {};
    const i64 bytes = bins * (is_half() ? 2 : sizeof(T));
    const char* start = static_cast<const char*>(tensor) + offset(t, t.band) * bytes;
    return {start, start + t.band.count * t.band.rows() * row_size * bytes};
  }

  static void fetch_meanwhile(const Workspace& w, Upcoming first, Upcoming second) {
    w.convolution.upcoming[0] = first;
    w.convolution.upcoming[1] = second;
  }

  Maps<const T> read_x(const Task& t, const Workspace& w) const {
    const Band band = widened(t.band, 2);
    if (in_place) return {band, static_cast<const T*>(h.x) + offset(t, band), row_size};
    for (i64 row = 0; row < band.count * band.rows(); ++row) clear(w.x + row * pitch + row_size, L);
    Stored<T>{h.x, h.dtype, row_size}.get(offset(t, band), w.x, pitch, band.count * band.rows(), row_size);
    return {band, w.x, pitch};
  }

  Maps<T> convolve(const Task& t, const Maps<const T>& x, const Workspace& w) const {
    const Maps<T> z{widened(t.band, 1), w.z, pitch};
    convolution.convolve(filter.data(), x, z, w.convolution);
    return z;
  }

  void differentiate(const Task& t, const Task& next, const Workspace& w) const {
    fetch_meanwhile(w, part(h.grad_y, t, h.bins), {});
    const Maps<const T> x = read_x(t, w);
    const Maps<T> z = convolve(t, x, w);
    bins.backward(z, t.image, t.band, w.bins);
    const i64 start = offset(t, t.band);
    const Maps<T> grad_x{t.band, in_place ? static_cast<T*>(h.grad_x) + start : w.grad_x, in_place ? row_size : pitch};
    fetch_meanwhile(w, part(h.grad_x, next, 1), part(h.x, next, 1));
    // The sums of x * grad_x and of z * grad_z are the same function of the weights, so either gives their gradient.
    convolution.convolve(transposed_filter.data(), z, grad_x, w.convolution, x, w.grad_filter);
    if (!in_place)
      Stored<T>{h.grad_x, h.dtype, row_size}.put(start, w.grad_x, pitch, t.band.count * t.band.rows(), row_size);
  }

  void write_gradients(const double* transposed_taps, const double* of_bins) const {
    for (i64 output = 0; output < C; ++output) {
      for (i64 input = 0; input < C; ++input) {
        const i64 first = (output * C + input) * 9;
        T* to = static_cast<T*>(h.grad_weight) + first;
        const auto folded = [&](int tap) { return convolution.tap_gradient(transposed_taps, input, output, 8 - tap); };
        const double centre = folded(CENTRE_TAP);
        for (int tap = 0; tap < 9; ++tap) to[tap] = T(folded(tap) - h.theta * centre);
      }
    }
    for (i64 i = h.weight_count(); i < h.parameter_count(); ++i)
      write_parameter_gradient<T>(h, i, [&](i64 column) { return of_bins[column - h.weight_count()]; });
  }

  const Histogram h;
  const bool gradient;
  const i64 C, row_size, pitch, band_rows, bands, task_maps, tasks;
  const bool in_place;  // whether the convolution can read x and write its gradient where they lie
  const Convolution convolution;
  const SoftBins<T> bins;
  const Buffer<V> filter, transposed_filter;
};

template <class T> void run(const Histogram& h, bool gradient, i64 threads) {
  with_channels_per_vector<T>(h.channels, [&](auto channels) {
    const Plan<T, channels()> plan(h, gradient);
    gradient ? plan.backward(threads) : plan.forward(threads);
  });
}

}  // namespace

void histogram_forward(const Histogram& h, i64 threads) {
  h.dtype == DType::f64 ? run<double>(h, false, threads) : run<float>(h, false, threads);
}

void histogram_backward(const Histogram& h, i64 threads) {
  h.dtype == DType::f64 ? run<double>(h, true, threads) : run<float>(h, true, threads);
}

}  // namespace fas::FAS_ISA
