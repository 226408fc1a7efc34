// Arguments of the kernels that make up a frozen transformer block with adapters.
#pragma once

#include "base.h"

namespace fas {

// fas/ops/junction.py has the equations. `branch`, `normed`, `unit` and their gradients have `dtype`;
// the rest is fp64 if they are, and otherwise fp32. A part that is absent is null.
struct Junction {
  i64 batch, tokens, prefix_tokens, dim, up_width, down_width;
  double eps, keep_scale;
  DType dtype;
  const void *scale, *prefix, *patches;
  const std::uint8_t* keep;
  const void *up_weight, *up_bias, *norm_weight, *norm_bias, *down_weight, *down_bias;
  // Kept for the backward pass: the tokens before the norm's weight and bias, the reciprocal of their
  // deviation, and the down-projection before its activation.
  void *unit, *inverse_deviation, *projected;
  // The next six are values in the forward pass, and their gradients in the backward pass.
  void *residual, *branch, *total, *normed, *next_prefix, *next_patches;
  void *grad_prefix, *grad_patches;
  void* grad_parameters;  // up_weight, up_bias, down_weight and down_bias, end to end
};

struct Attention {
  const void* qkv;  // [B, N, 3, heads, size]
  void* out;        // [B, N, heads, size]: the output, or in the backward pass its gradient
  void* grad_qkv;
  i64 batch, tokens, heads, size;
  double scale;
  DType dtype;
};

// y = gelu(x), and where `slope` is given its derivative. Either may be x itself.
struct Gelu {
  const void* x;
  void *y, *slope;
  i64 count, quick;
  DType dtype;
};

// Row i of `values` is about offsets[i] + scales[i] * codes[i], with codes from 0 to 255.
struct Quantize {
  const void* values;
  std::uint8_t* codes;
  float *scales, *offsets;
  i64 rows, columns;
  DType dtype;
};

// values = scales[i] * product + offsets[i] * weight_sums + bias
struct Dequantize {
  const float *product, *scales, *offsets, *weight_sums, *bias;
  void* values;
  i64 rows, columns;
  DType dtype;
};

}  // namespace fas
