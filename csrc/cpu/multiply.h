// The instructions that products are made of. Each adds to its sums the products of what a lane of a and b holds.
#pragma once

#include "storage.h"

namespace fas::FAS_ISA {

template <class V> FAS_INLINE V multiply_add(V sum, V a, V b) { return sum + a * b; }

#if defined(__AVX512BF16__)
// Each word holds two bf16 values that are neighbours along the summed axis.
FAS_INLINE Floats multiply_add(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
}
#endif

struct OfFloats {
  template <class Sums, class V> static FAS_INLINE Sums add(Sums sum, V a, V b) { return multiply_add(sum, a, b); }
};

#if defined(__AVX2__)
using Integers = Vec<std::int32_t>;

// Four unsigned codes in each word of a, and four signed ones in b, on a processor with VNNI. In assembly it
// needs no build of its own, and the intrinsic would make gcc copy every sum to another register and back.
struct OfFourCodes {
  static FAS_INLINE Integers add(Integers sum, Words a, Words b) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(FAS_AVX_VNNI)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
    __builtin_trap();  // such a build does not offer avx2_vnni
#endif
    return sum;
  }
};

// The same without VNNI. Two products are first added in 16 bits, which holds them if b is quantised `in_pairs`.
struct OfCodePairs {
  static FAS_INLINE Integers add(Integers sum, Words a, Words b) {
    Words pairs;
    asm("vpmaddubsw %3, %2, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(pairs)
        : "v"(a), "v"(b), "v"(splat<u32>(0x10001)));
    return sum;
  }
};
#endif

}  // namespace fas::FAS_ISA
