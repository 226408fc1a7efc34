// fas._cpu: one submodule of kernels for each instruction set that this processor runs.
#include "../common/bind.h"

#define FAS_KERNELS(X, isa)             \
  X(isa, histogram_forward, Histogram)  \
  X(isa, histogram_backward, Histogram) \
  X(isa, style_forward, Style)          \
  X(isa, style_backward, Style)         \
  X(isa, junction_forward, Junction)    \
  X(isa, junction_backward, Junction)   \
  X(isa, attention_forward, Attention)  \
  X(isa, attention_backward, Attention) \
  X(isa, quantize, Quantize)            \
  X(isa, linear_epilogue, Linear)

#define FAS_DECLARE(isa, name, Args) \
  namespace fas::isa {               \
  void name(const Args&, i64);       \
  }
#define FAS_DEFINE(isa, name, Args) fas::define(kernels, #name, fas::isa::name);
#define FAS_OFFER(isa)                         \
  {                                            \
    auto kernels = module.def_submodule(#isa); \
    FAS_KERNELS(FAS_DEFINE, isa)               \
    offered.insert(0, #isa);                   \
  }
#define FAS_OFFER_LINEAR(isa, bf16)                \
  {                                                \
    pybind11::module_ kernels = module.attr(#isa); \
    FAS_DEFINE(isa, linear, Linear)                \
    kernels.attr("linear_takes_bf16") = bf16;      \
  }

FAS_KERNELS(FAS_DECLARE, baseline)
FAS_KERNELS(FAS_DECLARE, avx2)
FAS_KERNELS(FAS_DECLARE, avx512)
FAS_KERNELS(FAS_DECLARE, avx512_bf16)
FAS_DECLARE(avx2, linear, Linear)
FAS_DECLARE(avx512, linear, Linear)
FAS_DECLARE(avx512_bf16, linear, Linear)

PYBIND11_MODULE(_cpu, module) {
  pybind11::list offered;
  FAS_OFFER(baseline)
#if defined(__x86_64__)
  // These are the features that setup.py compiles each set with.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    FAS_OFFER(avx2)
    FAS_OFFER_LINEAR(avx2, false)
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    FAS_OFFER(avx512)
    FAS_OFFER_LINEAR(avx512, false)
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
      FAS_OFFER(avx512_bf16)
      FAS_OFFER_LINEAR(avx512_bf16, true)
    }
  }
#endif
  module.attr("instruction_sets") = offered;  // best first
}
