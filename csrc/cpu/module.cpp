// fas._cpu: one submodule of kernels for each instruction set that this processor runs.
#include "../common/bind.h"
#include "replay.h"

#define FAS_KERNELS(X, isa)               \
  X(isa, histogram_forward, Histogram)    \
  X(isa, histogram_backward, Histogram)   \
  X(isa, style_forward, Style)            \
  X(isa, style_backward, Style)           \
  X(isa, junction_forward, Junction)      \
  X(isa, junction_backward, Junction)     \
  X(isa, attention_forward, Attention)    \
  X(isa, attention_backward, Attention)   \
  X(isa, class_attention, ClassAttention) \
  X(isa, quantize, Quantize)              \
  X(isa, quantize_weight, QuantizeWeight) \
  X(isa, linear_epilogue, Linear)

#define FAS_DECLARE(isa, name, Args) void name(const Args&, i64);
#define FAS_DEFINE(isa, name, Args) fas::define(kernels, #name, fas::isa::name);

// Declares one build of the kernels, and `fas::isa::define_all` to put it in a submodule.
#define FAS_BUILD(isa)                                                          \
  namespace fas::isa {                                                          \
  FAS_KERNELS(FAS_DECLARE, isa)                                                 \
  FAS_DECLARE(isa, linear, Linear)                                              \
  double multiply_only(Instruction, i64, i64);                                  \
  inline void define_all(pybind11::module_ kernels) {                           \
    FAS_KERNELS(FAS_DEFINE, isa)                                                \
    kernels.def("multiply_only", [](i64 instruction, i64 rounds, i64 threads) { \
      return multiply_only(Instruction(instruction), rounds, threads);          \
    });                                                                         \
  }                                                                             \
  }

FAS_BUILD(baseline)

#if defined(__x86_64__)
#include <cpuid.h>

FAS_BUILD(avx2)
FAS_BUILD(avx512)
FAS_BUILD(avx512_bf16)

// Older compilers' __builtin_cpu_supports does not know it.
static bool has_avx_vnni() {
#if defined(FAS_AVX_VNNI)
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
#else
  return false;
#endif
}
#endif

PYBIND11_MODULE(_cpu, module) {
  pybind11::list offered;
  const auto offer = [&](const char* name, auto define_all) {
    pybind11::module_ kernels = module.def_submodule(name);
    define_all(kernels);
    offered.insert(0, name);
    return kernels;
  };
  offer("baseline", fas::baseline::define_all);
#if defined(__x86_64__)
  const auto offer_with_linear = [&](const char* name, auto define_all, auto linear, bool vnni, bool bf16) {
    pybind11::module_ kernels = offer(name, define_all);
    fas::define(kernels, "linear", linear);
    kernels.attr("has_vnni") = vnni;
    kernels.attr("linear_takes_bf16") = bf16;
  };
  // These are the features that setup.py compiles each set with. VNNI needs no build of its own.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  if (avx2) offer_with_linear("avx2", fas::avx2::define_all, fas::avx2::linear, false, false);
  if (avx2 && has_avx_vnni()) offer_with_linear("avx2_vnni", fas::avx2::define_all, fas::avx2::linear, true, false);
  if (avx512) offer_with_linear("avx512", fas::avx512::define_all, fas::avx512::linear, false, false);
  if (avx512_vnni) offer_with_linear("avx512_vnni", fas::avx512::define_all, fas::avx512::linear, true, false);
  if (avx512_vnni && __builtin_cpu_supports("avx512bf16"))
    offer_with_linear("avx512_bf16", fas::avx512_bf16::define_all, fas::avx512_bf16::linear, true, true);
#endif
  fas::define_replay(module);
  module.attr("instruction_sets") = offered;  // best first
}
