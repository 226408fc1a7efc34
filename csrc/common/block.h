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

// Row i of `values` is about ranges[i].offset + ranges[i].scale * codes[i], with codes from 0 to 255.
struct Range {
  float scale, offset;
};

struct Quantize {
  const void* values;
  std::uint8_t* codes;
  Range* ranges;
  i64 rows, columns;
  DType dtype;
};

// The values are those of Ending in fas/ops/linear.py.
enum class Ending : i64 { none, gelu, quick_gelu, times_slopes };

// y = ending(x weights + bias). `linear` does it all. `end_linear` takes the product in place of x: in
// fp32, with its rows' `ranges`, if it was of codes.
struct Linear {
  const void* x;
  const std::uint32_t* panels;  // [outputs / 64, words, 64]: a word has as many of an output's weights as fit
  const Range* ranges;
  const float *weight_scales, *weight_sums;  // null unless the weights are codes
  const void* bias;
  void *y, *slopes;
  i64 rows, inputs, outputs;
  Ending ending;
  DType dtype;
};

}  // namespace fas
