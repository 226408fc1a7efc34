// style_loss on a GPU: everything around the matrix products, which cuBLAS takes through torch.
// In channel space the matrices are ordered [D, n], as the tokens are.
#pragma once

#include "../common/style.h"
#include "device.cuh"

namespace fas::cuda::style {

constexpr int THREADS = 128, GROUPS = 2048;

// body(sample, row of the sample's DN, offset in `matrices`), a block to a row.
template <class Body> __device__ __forceinline__ void for_rows(const Style& s, Body body) {
  const i64 rows = s.domains * s.length;
  for (i64 i = blockIdx.x; i < s.samples * rows; i += gridDim.x) {
    const i64 sample = i / rows, row = i % rows;
    body(sample, row, s.token_space ? i * s.channels : s.row_offset(sample, row));
  }
}

template <class S> __global__ void __launch_bounds__(THREADS, 2) basis(Style s) {
  for_rows(s, [&](i64 sample, i64 row, i64 offset) {
    const S* own = static_cast<const S*>(s.tokens) + s.row_offset(sample, row);
    const S* base = static_cast<const S*>(s.tokens) + s.row_offset(sample, row % s.length);
    for (i64 c = threadIdx.x; c < s.channels; c += THREADS)
      s.matrices[offset + c] = row < s.length ? float(own[c]) : float(own[c]) - float(base[c]);
  });
}

// The sum of every thread's value, in thread 0.
__device__ __forceinline__ float block_sum(float value) {
  __shared__ float sums[THREADS];
  sums[threadIdx.x] = value;
  for (int half = THREADS / 2; half > 0; half /= 2) {
    __syncthreads();
    if (int(threadIdx.x) < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  return sums[threadIdx.x];
}

// Gram matrices to coefficients of type S, and this block's share of the loss.
template <class S> __global__ void __launch_bounds__(THREADS, 2) coefficients(Style s) {
  const i64 size = s.token_space ? s.length : s.channels, side = s.side();
  const float scale = float(s.gram_scale());
  // Rounded by itself: fused into a subtraction, it would leave a residue between equal domains.
  const auto get = [&](i64 i) { return __fmul_rn(s.matrices[i], scale); };
  const auto put = [&](i64 i, float value) {
    if (s.coefficients) static_cast<S*>(s.coefficients)[i] = S(value);
  };
  float loss = 0;
  for (i64 row = blockIdx.x; row < s.samples * size; row += gridDim.x) {
    const i64 start = (row / size * side + row % size) * side;
    for (i64 at = start + threadIdx.x; at < start + size; at += THREADS) {
      if (s.token_space) {
        loss += token_coefficients<float>(
            s.domains, [&](i64 a, i64 b) { return get(at + (a * side + b) * size); },
            [&](i64 a, i64 b, float value) { put(at + (a * side + b) * size, value); });
      } else {
        const i64 domain = s.samples * side * side;
        loss += channel_coefficients<float>(
            s.domains, [&](i64 d) { return get(at + d * domain); },
            [&](i64 d, float value) { put(at + d * domain, value); });
      }
    }
  }
  loss = block_sum(loss);
  if (threadIdx.x == 0) s.partials[blockIdx.x] = loss;
}

__host__ __device__ __forceinline__ i64 coefficient_blocks(const Style& s) {
  return lesser<i64>(s.samples * (s.token_space ? s.length : s.channels), GROUPS);
}

static __global__ void __launch_bounds__(THREADS, 2) total(Style s) {
  float loss = 0;
  for (i64 i = threadIdx.x; i < coefficient_blocks(s); i += THREADS) loss += s.partials[i];
  loss = block_sum(loss);
  if (threadIdx.x == 0) *static_cast<float*>(s.loss) = loss < 0 ? 0.0f : float(loss * s.loss_scale());
}

// Weights the product by the loss's gradient, and stores it in the tokens' order and type.
template <class S> __global__ void __launch_bounds__(THREADS, 2) gradient(Style s) {
  const float scale = float(*static_cast<const float*>(s.grad_loss) * s.gradient_scale());
  for_rows(s, [&](i64 sample, i64 row, i64 offset) {
    S* to = static_cast<S*>(s.grad_tokens) + s.row_offset(sample, row);
    for (i64 c = threadIdx.x; c < s.channels; c += THREADS) to[c] = S(s.matrices[offset + c] * scale);
  });
}

}  // namespace fas::cuda::style
