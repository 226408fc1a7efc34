// Types and small helpers that host and device code share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FAS_INLINE __host__ __device__ __forceinline__
#else
#define FAS_INLINE inline __attribute__((always_inline))
#endif

namespace fas {

using i64 = std::int64_t;

// How a tensor is stored. The values are DTYPE_CODES in fas/ops/native.py.
enum class DType : i64 { f32, f64, bf16, f16 };

template <class T> static FAS_INLINE constexpr T lesser(T a, T b) { return b < a ? b : a; }
template <class T> static FAS_INLINE constexpr T greater(T a, T b) { return a < b ? b : a; }
static FAS_INLINE constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
static FAS_INLINE constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

}  // namespace fas
