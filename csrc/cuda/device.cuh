// What every CUDA kernel here needs: conversions, 16-byte accesses and the launch.
//
// Nothing here or in the kernels goes beyond what tests/cuda_shim provides, so the same source runs on a CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../common/base.h"

namespace fas::cuda {

// Sixteen bytes of consecutive values, which move in one instruction.
template <class S> struct alignas(16) Packet {
  static constexpr int SIZE = 16 / sizeof(S);
  S values[SIZE];
};

// Whether every run of Packet<S>::SIZE values in rows of `row_size` starts on a 16-byte boundary.
template <class S> __device__ __forceinline__ bool in_packets(const S* data, i64 row_size) {
  return reinterpret_cast<std::uintptr_t>(data) % 16 == 0 && row_size % Packet<S>::SIZE == 0;
}

struct Exp {
  __host__ __device__ __forceinline__ float operator()(float x) const { return expf(x); }
};

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Queues a kernel and returns. Nothing is allocated or awaited, so a graph can capture it.
template <class Args> void launch(void (*kernel)(Args), i64 blocks, int threads, i64 stream, Args args) {
  if (blocks > 0x7fffffff) throw std::length_error("the tensor needs more blocks than a CUDA grid has");
  void* arguments[] = {&args};
  check(cudaLaunchKernel(kernel, dim3(unsigned(blocks)), dim3(threads), arguments, 0,
                         reinterpret_cast<cudaStream_t>(stream)));
}

// Calls body with a value of the type that `dtype` names.
template <class Body> void with_storage(DType dtype, Body body) {
  if (dtype == DType::f32) return body(float());
  if (dtype == DType::bf16) return body(__nv_bfloat16());
  if (dtype == DType::f16) return body(__half());
  throw std::invalid_argument("the CUDA kernels take float32, bfloat16 or float16");
}

}  // namespace fas::cuda
