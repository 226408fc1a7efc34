// Runs every CUDA kernel on buffers of exactly the right size, for the sanitizers to watch.
#include "cuda/launchers.cuh"

using namespace fas;
using namespace fas::cuda;

// `shift` moves the data off the 16-byte boundary.
template <class S> struct Tensor {
  std::vector<S> values;
  S* data;
  explicit Tensor(i64 count, int shift = 0) : values(count + shift), data(values.data() + shift) {
    for (i64 i = 0; i < count; ++i) data[i] = S(float(i % 13 - 6) / 8);
  }
};

template <class S> void run_histogram(DType dtype, i64 B, i64 H, i64 W, i64 C, i64 K, int shift, i64 groups) {
  const i64 size = B * H * W * C;
  Tensor<S> x(size, shift), y(size * K, shift), grad_x(size, shift);
  Tensor<float> weight(C * C * 9), centers(C * K), widths(C * K), grad_z(size),
      partials(groups * (C * C * 9 + 2 * C * K));
  Tensor<float> grad_weight(C * C * 9), grad_centers(C * K), grad_widths(C * K);
  Histogram h{x.data, weight.data, centers.data, widths.data, B, H, W, C, K, 0.7, dtype};
  h.y = h.grad_y = y.data;
  h.grad_x = grad_x.data;
  h.grad_weight = grad_weight.data;
  h.grad_centers = grad_centers.data;
  h.grad_widths = grad_widths.data;
  h.grad_z = grad_z.data;
  h.partials = partials.data;
  h.groups = groups;
  histogram_forward(h, 0);
  histogram_backward(h, 0);
}

void run_style(i64 D, i64 n, i64 N, i64 C, bool token_space) {
  const i64 size = D * n * N * C, gram_size = token_space ? n * D * N * D * N : D * n * C * C;
  Tensor<float> tokens(size), gradient(size), basis(size), grams(gram_size), coefficients(gram_size), loss(1);
  Tensor<float> partials(style::GROUPS);
  Style s{tokens.data, D, n, N, C, DType::f32, token_space};
  s.coefficients = coefficients.data;
  s.loss = s.grad_loss = loss.data;
  s.grad_tokens = gradient.data;
  s.matrices = basis.data;
  s.partials = partials.data;
  style_basis(s, 0);
  style_backward(s, 0);
  s.matrices = grams.data;
  style_forward(s, 0);
}

int main() {
  run_histogram<float>(DType::f32, 2, 14, 14, 8, 1, 0, 1);
  run_histogram<float>(DType::f32, 1, 17, 3, 11, 2, 0, 2);
  run_histogram<__nv_bfloat16>(DType::bf16, 1, 2, 17, 8, 1, 1, 1);
  run_histogram<__half>(DType::f16, 1, 1, 1, 8, 1, 0, 1);
  run_style(3, 2, 2, 9, true);
  run_style(2, 1, 5, 3, false);
}
