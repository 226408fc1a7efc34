// Enough of CUDA to run csrc/cuda unchanged on a CPU: a real thread for each CUDA thread, so that
// ThreadSanitizer sees a missing barrier, and one block after another.
#pragma once

#include <pthread.h>

#include <cmath>
#include <thread>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) float2 {
  float x, y;
};

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

inline thread_local dim3 threadIdx, blockIdx, gridDim;
inline pthread_barrier_t block_barrier;
inline void __syncthreads() { pthread_barrier_wait(&block_barrier); }

inline float __fmul_rn(float a, float b) { return a * b; }

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <class Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args), dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t) {
  if (grid.x == 0 || block.x == 0 || block.x > 1024) return cudaErrorInvalidConfiguration;
  pthread_barrier_init(&block_barrier, nullptr, block.x);
  std::vector<std::thread> threads;
  for (unsigned thread = 0; thread < block.x; ++thread) {
    threads.emplace_back([=] {
      threadIdx = thread;
      gridDim = grid;
      for (unsigned index = grid.x; index-- > 0;) {  // backwards, since no kernel may rely on the order
        blockIdx = index;
        kernel(*static_cast<Args*>(arguments[0]));
        __syncthreads();  // the next block takes over the shared memory
      }
    });
  }
  for (auto& thread : threads) thread.join();
  pthread_barrier_destroy(&block_barrier);
  return cudaSuccess;
}
