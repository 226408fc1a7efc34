// Arguments of the kernels that make up a frozen transformer block with adapters.
#pragma once

#include "base.h"

namespace fas {

// fas/ops/junction.py has the equations. `branch`, `normed`, `unit` and their gradients have `dtype`;
// the rest is fp64 if they are, and otherwise fp32. A part that is absent is null.
struct Junction {
  i64 batch, tokens, prefix_tokens, dim, up_width, down_width;
  double eps, mask_scale;
  DType dtype;
  const void *residual, *branch, *scale, *prefix, *patches;
  const std::uint8_t* mask;
  const void *up_weight, *up_bias, *norm_weight, *norm_bias, *down_weight, *down_bias;
  void *total, *normed, *next_prefix, *next_patches;
  // Saved for the backward pass: the tokens before the norm's weight and bias, the reciprocal of their
  // deviation, and the down-projection before its activation.
  void *unit, *inverse_deviation, *projected;
  const void *grad_total, *grad_normed, *grad_next_prefix, *grad_next_patches;
  void *grad_residual, *grad_branch, *grad_prefix, *grad_patches;
  void* grad_parameters;  // up_weight, up_bias, down_weight and down_bias, end to end
};

struct Attention {
  const void* qkv;  // [B, N, 3, heads, size]
  void* out;        // [B, N, heads, size]
  void *grad_out, *grad_qkv;
  i64 batch, tokens, heads, size;
  double scale;
  DType dtype;
};

// A row of codes is padded to a multiple of this.
constexpr i64 CODE_GROUP = 64;

// The first token's attention, from the tokens and the weights that would make their queries, keys and values.
struct ClassAttention {
  const void* x;              // [B, N, dim]
  const void *weight, *bias;  // [3, heads, size, dim] and [3, heads, size]
  void* out;                  // [B, heads, size]
  i64 batch, tokens, dim, heads, size;
  DType dtype;
};

// Once it is rotated, row i of `values` is about ranges[i].offset + ranges[i].scale * codes[i], with codes from 0
// to 255. The scale is NaN if any value is not finite.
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

struct QuantizeWeight {
  const void* weight;    // [outputs, inputs]
  std::uint32_t* codes;  // from -127 to 127, in panels of [outputs / 64, inputs / 4, 64] words
  float *scales, *sums;  // of each output's codes, and of the weights that they stand for
  i64 outputs, inputs;
  i64 in_pairs;  // then neighbours add up to at most 128, as a product without VNNI needs
  DType dtype;
};

// Those of csrc/cpu/multiply.h. The values are those of Instruction in bench/peak.py.
enum class Instruction : i64 { fp32, bf16, four_codes, code_pairs };

// The values are those of Epilogue in fas/ops/linear.py.
enum class Epilogue : i64 { none, gelu, quick_gelu, times_slopes };

// y = epilogue(x weight^T + bias). `linear` does it all, and `linear_epilogue` starts from `product`.
struct Linear {
  const void* x;
  const void* weight;  // [outputs, inputs], or the other way round if it is `transposed`
  i64 transposed;
  // In 8 bits, in place of the weight: what `quantize_weight` made of it.
  const std::uint32_t* codes;
  const float *code_scales, *code_sums;
  i64 in_pairs;
  const void* product;  // in fp32, with its rows' `ranges`, if it was of codes
  const Range* ranges;
  const void* bias;
  void *y, *slopes;
  i64 rows, inputs, outputs;
  Epilogue epilogue;
  DType dtype;
};

}  // namespace fas
