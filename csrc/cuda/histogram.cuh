// cdc_histogram on a GPU.
//
// A block works on a tile of 16 x 16 pixels, eight channels at a time, so its shared memory is the same
// for every shape. A thread holds two channels of eight neighbouring pixels: each value that it reads
// from shared memory then feeds a dozen multiplications.
#pragma once

#include "../common/histogram.h"
#include "device.cuh"

namespace fas::cuda::histogram {

constexpr int TILE = 16, INNER = TILE - 2, CHUNK = 8, STRIP = 8, THREADS = 128;
constexpr int PITCH = (TILE + 2) * CHUNK + 4;  // the padding puts eight consecutive rows in different banks
constexpr int CHUNK_WEIGHTS = 9 * CHUNK * CHUNK;

// A chunk of channels over a tile and a border of one pixel.
struct alignas(16) Map {
  float values[(TILE + 2) * PITCH];
  __device__ __forceinline__ float* at(int row, int column) {
    return values + (row + 1) * PITCH + (column + 1) * CHUNK;
  }
};

struct alignas(16) Weights {
  float values[9][CHUNK / 4][CHUNK][4];  // tap, four inputs, output, input
};

struct Tile {
  i64 image, top, left;

  // Tiles lie `step` apart, and the first starts `border` before the map.
  __device__ __forceinline__ Tile(const Histogram& h, i64 index, int step, int border) {
    const i64 across = ceil_div(h.width, step), down = ceil_div(h.height, step);
    image = index / across / down;
    top = index / across % down * step - border;
    left = index % across * step - border;
  }
  __device__ __forceinline__ bool inside(const Histogram& h, int row, int column) const {
    return top + row >= 0 && top + row < h.height && left + column >= 0 && left + column < h.width;
  }
  __device__ __forceinline__ i64 pixel(const Histogram& h, int row, int column) const {
    return (image * h.height + top + row) * h.width + left + column;
  }
  __device__ __forceinline__ float share(const Histogram& h, int row, int column) const {
    return 1.0f / float(window_span(top + row, h.height) * window_span(left + column, h.width));
  }
};

// The pixels and channels of a tile that this thread computes.
struct Strip {
  int channel, row, column;
  float values[STRIP][2];

  __device__ __forceinline__ Strip()
      : channel(threadIdx.x % 4 * 2), row(threadIdx.x / 4 % TILE), column(threadIdx.x / (4 * TILE) * STRIP), values{} {}

  __device__ __forceinline__ void put(Map& map) const {
#pragma unroll
    for (int p = 0; p < STRIP; ++p)
      *reinterpret_cast<float2*>(map.at(row, column + p) + channel) = {values[p][0], values[p][1]};
  }
};

// One bin of a chunk of channels, in a [B, H, W, C * bins] tensor.
template <class S> struct Slice {
  S* data;
  int first, bins, bin;
};

// Fills the map and its border, with zeros outside the image. Windows divides by each window's size.
template <bool Windows, class S>
__device__ __forceinline__ void load_map(const Histogram& h, const Tile& tile, Slice<const S> from, Map& map) {
  constexpr int N = Packet<S>::SIZE, PARTS = CHUNK / N, SIDE = TILE + 2;
  const bool packets = from.bins == 1 && in_packets(from.data, h.channels);
  for (int i = threadIdx.x; i < SIDE * SIDE * PARTS; i += THREADS) {
    const int row = i / PARTS / SIDE - 1, column = i / PARTS % SIDE - 1, channel = from.first + i % PARTS * N;
    Packet<float> out[N / 4] = {};
    if (tile.inside(h, row, column) && channel < h.channels) {
      const S* at = from.data + (tile.pixel(h, row, column) * h.channels + channel) * from.bins + from.bin;
      const float scale = Windows ? tile.share(h, row, column) : 1.0f;
      Packet<S> in;
      if (packets) {
        in = *reinterpret_cast<const Packet<S>*>(at);
      } else {
#pragma unroll
        for (int c = 0; c < N; ++c) in.values[c] = channel + c < h.channels ? at[c * from.bins] : S(0.0f);
      }
#pragma unroll
      for (int c = 0; c < N; ++c) out[c / 4].values[c % 4] = float(in.values[c]) * scale;
    }
#pragma unroll
    for (int q = 0; q < N / 4; ++q) reinterpret_cast<Packet<float>*>(map.at(row, column) + i % PARTS * N)[q] = out[q];
  }
}

// Writes the tile, or with Windows the means of its inner pixels' 3 x 3 windows.
template <bool Windows, class S>
__device__ __forceinline__ void store_map(const Histogram& h, const Tile& tile, Map& map, Slice<S> to) {
  constexpr int N = Packet<S>::SIZE, PARTS = CHUNK / N, SIDE = Windows ? INNER : TILE, REACH = Windows;
  const bool packets = to.bins == 1 && in_packets(to.data, h.channels);
  for (int i = threadIdx.x; i < SIDE * SIDE * PARTS; i += THREADS) {
    const int row = i / PARTS / SIDE + REACH, column = i / PARTS % SIDE + REACH, channel = to.first + i % PARTS * N;
    if (!tile.inside(h, row, column) || channel >= h.channels) continue;
    float sums[N] = {};
#pragma unroll
    for (int dy = -REACH; dy <= REACH; ++dy) {
#pragma unroll
      for (int dx = -REACH; dx <= REACH; ++dx) {
#pragma unroll
        for (int q = 0; q < N / 4; ++q) {
          const auto part = reinterpret_cast<const Packet<float>*>(map.at(row + dy, column + dx) + i % PARTS * N)[q];
#pragma unroll
          for (int c = 0; c < 4; ++c) sums[4 * q + c] += part.values[c];
        }
      }
    }
    const float scale = Windows ? tile.share(h, row, column) : 1.0f;
    Packet<S> out;
#pragma unroll
    for (int c = 0; c < N; ++c) out.values[c] = S(sums[c] * scale);
    S* at = to.data + (tile.pixel(h, row, column) * h.channels + channel) * to.bins + to.bin;
    if (packets) {
      *reinterpret_cast<Packet<S>*>(at) = out;
    } else {
#pragma unroll
      for (int c = 0; c < N; ++c)
        if (channel + c < h.channels) at[c * to.bins] = out.values[c];
    }
  }
}

// Output channels `first` onwards of the folded convolution, or of its transpose. The map is left
// holding the last chunk of `source`, and other threads may still be reading it.
template <bool Transposed, class S>
__device__ __forceinline__ Strip convolve(const Histogram& h, const Tile& tile, const S* source, int first, Map& map,
                                          Weights& weights) {
  Strip z;
  for (int chunk = 0; chunk < h.channels; chunk += CHUNK) {
    __syncthreads();  // whoever read the map and the weights before has finished
    load_map<false, S>(h, tile, {source, chunk, 1, 0}, map);
    if (threadIdx.x < CHUNK * CHUNK) {
      const int o = threadIdx.x / CHUNK, i = threadIdx.x % CHUNK, output = first + o, input = chunk + i;
      const i64 pair = Transposed ? input * h.channels + output : output * h.channels + input;
      const bool real = output < h.channels && input < h.channels;
      float taps[9];
#pragma unroll
      for (int tap = 0; tap < 9; ++tap) taps[tap] = real ? static_cast<const float*>(h.weight)[pair * 9 + tap] : 0.0f;
#pragma unroll
      for (int tap = 0; tap < 9; ++tap)
        weights.values[Transposed ? 8 - tap : tap][i / 4][o][i % 4] = folded_weight(taps, tap, float(h.theta));
    }
    __syncthreads();
#pragma unroll 1
    for (int step = 0; step < 6; ++step) {
      const int dy = step / 2, half = step % 2;
      Packet<float> w[3][2];
#pragma unroll
      for (int t = 0; t < 6; ++t)
        w[t / 2][t % 2] =
            *reinterpret_cast<const Packet<float>*>(weights.values[dy * 3 + t / 2][half][z.channel + t % 2]);
#pragma unroll
      for (int column = 0; column < STRIP + 2; ++column) {
        const auto x = reinterpret_cast<const Packet<float>*>(map.at(z.row + dy - 1, z.column + column - 1))[half];
#pragma unroll
        for (int dx = 0; dx < 3; ++dx) {
          if (column - dx < 0 || column - dx >= STRIP) continue;
#pragma unroll
          for (int t = 0; t < 8; ++t) z.values[column - dx][t % 2] += x.values[t / 2] * w[dx][t % 2].values[t / 2];
        }
      }
    }
  }
  return z;
}

// A bin's centre or width, for a channel that may be padding.
__device__ __forceinline__ float bin_parameter(const Histogram& h, const void* values, int channel, int bin) {
  return channel < h.channels ? static_cast<const float*>(values)[channel * h.bins + bin] : 0.0f;
}

template <class S> __global__ void __launch_bounds__(THREADS, 4) forward(Histogram h) {
  __shared__ Map map;
  __shared__ Weights weights;
  const Tile tile(h, blockIdx.x, INNER, 1);
  for (int first = 0; first < h.channels; first += CHUNK) {
    const Strip z = convolve<false>(h, tile, static_cast<const S*>(h.x), first, map, weights);
    for (int bin = 0; bin < h.bins; ++bin) {
      Strip values;
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const float center = bin_parameter(h, h.centers, first + z.channel + c, bin);
        const float width = bin_parameter(h, h.widths, first + z.channel + c, bin);
#pragma unroll
        for (int p = 0; p < STRIP; ++p)
          values.values[p][c] =
              tile.inside(h, z.row, z.column + p) ? bin_value(z.values[p][c], center, width, Exp()) : 0.0f;
      }
      __syncthreads();
      values.put(map);
      __syncthreads();  // a window reads what other threads put
      store_map<true, S>(h, tile, map, {static_cast<S*>(h.y), first, int(h.bins), bin});
    }
  }
}

// The gradient of a chunk of z through one bin, from the map of y's gradient. Leaves this thread's sums
// for the two channels' centres, then their widths, in `sums`.
__device__ __forceinline__ void add_bin_gradient(const Histogram& h, const Tile& tile, Map& grad_y, const Strip& z,
                                                 int first, int bin, Strip& grad_z, float* sums) {
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    const float center = bin_parameter(h, h.centers, first + z.channel + c, bin);
    const float width = bin_parameter(h, h.widths, first + z.channel + c, bin);
    float columns[STRIP + 2], grad_center = 0, grad_width = 0;
#pragma unroll
    for (int p = 0; p < STRIP + 2; ++p) {
      const float* at = grad_y.at(z.row, z.column + p - 1) + z.channel + c;
      columns[p] = at[-PITCH] + at[0] + at[PITCH];
    }
#pragma unroll
    for (int p = 0; p < STRIP; ++p) {
      const float grad = tile.inside(h, z.row, z.column + p) ? columns[p] + columns[p + 1] + columns[p + 2] : 0.0f;
      const auto g = bin_gradient(z.values[p][c], center, width, grad, Exp());
      grad_z.values[p][c] += g.z;
      grad_center -= g.z;
      grad_width += g.width;
    }
    sums[c] = grad_center;
    sums[CHUNK + c] = grad_width;
  }
}

constexpr int BANDS = THREADS / (2 * CHUNK);

// The folded weight's gradient for a chunk of inputs and of outputs, in a part for each band of rows.
// A thread has one input, four outputs and all nine taps.
__device__ __forceinline__ void weight_gradient(Map& x, Map& grad_z, float (*parts)[CHUNK_WEIGHTS]) {
  const int input = threadIdx.x % CHUNK, half = threadIdx.x / CHUNK % 2, band = threadIdx.x / (2 * CHUNK);
  float sums[4][9] = {};
#pragma unroll 1
  for (int row = band * TILE / BANDS; row < (band + 1) * TILE / BANDS; ++row) {
#pragma unroll
    for (int column = 0; column < TILE; ++column) {
      const auto grad = reinterpret_cast<const Packet<float>*>(grad_z.at(row, column))[half];
#pragma unroll
      for (int tap = 0; tap < 9; ++tap) {
        const float value = x.at(row + tap / 3 - 1, column + tap % 3 - 1)[input];
#pragma unroll
        for (int o = 0; o < 4; ++o) sums[o][tap] += grad.values[o] * value;
      }
    }
  }
#pragma unroll
  for (int t = 0; t < 36; ++t) parts[band][((half * 4 + t / 9) * CHUNK + input) * 9 + t % 9] = sums[t / 9][t % 9];
}

__host__ __device__ __forceinline__ i64 tile_count(i64 batch, i64 height, i64 width, int step) {
  return batch * ceil_div(height, step) * ceil_div(width, step);
}

// Writes z's gradient, and this block's row of partial sums. One thread owns each sum throughout.
template <class S> __global__ void __launch_bounds__(THREADS, 4) backward_partials(Histogram h) {
  __shared__ Map x, gradients;
  __shared__ Weights weights;
  __shared__ float weight_parts[BANDS][CHUNK_WEIGHTS], bin_parts[THREADS / 4][2 * CHUNK];
  float* sums = h.partials + blockIdx.x * h.parameter_count();
  for (i64 index = blockIdx.x; index < tile_count(h.batch, h.height, h.width, TILE); index += gridDim.x) {
    const Tile tile(h, index, TILE, 0);
    const auto add = [&](i64 i, float value) { sums[i] = index == blockIdx.x ? value : sums[i] + value; };
    for (int first = 0; first < h.channels; first += CHUNK) {
      const Strip z = convolve<false>(h, tile, static_cast<const S*>(h.x), first, x, weights);
      Strip grad_z;
      for (int bin = 0; bin < h.bins; ++bin) {
        load_map<true, S>(h, tile, {static_cast<const S*>(h.grad_y), first, int(h.bins), bin}, gradients);
        __syncthreads();
        add_bin_gradient(h, tile, gradients, z, first, bin, grad_z, bin_parts[threadIdx.x / 4] + z.channel);
        __syncthreads();
        const int channel = first + threadIdx.x % CHUNK;
        if (threadIdx.x < 2 * CHUNK && channel < h.channels) {
          float total = 0;
          for (int part = 0; part < THREADS / 4; ++part) total += bin_parts[part][threadIdx.x];
          add(h.weight_count() + threadIdx.x / CHUNK * h.outputs() + channel * h.bins + bin, total);
        }
      }
      grad_z.put(gradients);
      __syncthreads();
      store_map<false, float>(h, tile, gradients, {h.grad_z, first, 1, 0});

      const int last = int(h.channels - 1) / CHUNK * CHUNK;  // which `x` still holds
      for (int chunk = last; chunk >= 0; chunk -= CHUNK) {
        if (chunk != last) {
          load_map<false, S>(h, tile, {static_cast<const S*>(h.x), chunk, 1, 0}, x);
          __syncthreads();
        }
        weight_gradient(x, gradients, weight_parts);
        __syncthreads();
        for (int i = threadIdx.x; i < CHUNK_WEIGHTS; i += THREADS) {
          const int output = first + i / 9 / CHUNK, input = chunk + i / 9 % CHUNK;
          float total = 0;
#pragma unroll
          for (int band = 0; band < BANDS; ++band) total += weight_parts[band][i];
          if (output < h.channels && input < h.channels) add((output * h.channels + input) * 9 + i % 9, total);
        }
      }
    }
  }
}

// The first blocks add up nine columns of partial sums each, in a fixed order; the rest write x's gradient.
template <class S> __global__ void __launch_bounds__(THREADS, 4) backward_finish(Histogram h) {
  constexpr int READERS = THREADS / 9;
  __shared__ Map map;
  __shared__ Weights weights;
  __shared__ double parts[READERS][9];
  const i64 index = blockIdx.x - ceil_div(h.parameter_count(), 9);
  if (index < 0) {
    const i64 first = i64(blockIdx.x) * 9, column = first + threadIdx.x % 9;
    if (threadIdx.x < READERS * 9 && column < h.parameter_count()) {
      double total = 0;
      for (i64 row = threadIdx.x / 9; row < h.groups; row += READERS)
        total += h.partials[row * h.parameter_count() + column];
      parts[threadIdx.x / 9][threadIdx.x % 9] = total;
    }
    __syncthreads();
    if (threadIdx.x < 9 && column < h.parameter_count()) {
      write_parameter_gradient<float>(h, column, [&](i64 i) {
        double total = 0;
        for (int reader = 0; reader < READERS; ++reader) total += parts[reader][i - first];
        return total;
      });
    }
    return;
  }
  const Tile tile(h, index, TILE, 0);
  for (int first = 0; first < h.channels; first += CHUNK) {
    const Strip grad_x = convolve<true, float>(h, tile, h.grad_z, first, map, weights);
    __syncthreads();
    grad_x.put(map);
    __syncthreads();
    store_map<false, S>(h, tile, map, {static_cast<S*>(h.grad_x), first, 1, 0});
  }
}

}  // namespace fas::cuda::histogram
