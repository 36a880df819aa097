// A stand-in for the little of CUDA that csrc/cuda uses, so that its kernels can be tested on a CPU.
//
// Each thread of a block is a fibre that runs until it meets a barrier or a shuffle. Blocks run one
// after another. Both orders flip from launch to launch, so a missing barrier or a read of another
// block's writes shows up as a wrong number. A barrier that some thread never reaches aborts.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define CUDART_VERSION 0

struct dim3 {
  unsigned x, y;
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
};
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };

inline dim3 threadIdx, blockIdx, gridDim;

namespace stand_in {

enum class State { kAtShuffle, kAtBarrier, kDone };

struct Fibre {
  jmp_buf place;
  State state;
  float offered, received;
  int partner;
};

constexpr int kMostThreads = 256, kStackBytes = 1 << 17;
inline Fibre fibres[kMostThreads];
inline jmp_buf scheduler;
inline std::function<void()> kernel;
inline bool backwards = false;

__attribute__((noinline)) inline void pause(State state) {
  fibres[threadIdx.x].state = state;
  if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) inline void resume(int thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibres[thread].place, 1);
}

inline void live() {
  for (;;) pause(State::kDone), kernel();
}

__attribute__((noinline)) inline void start(int thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = malloc(kStackBytes), context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, live, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

inline State common_state(int first, int count) {
  for (int i = first; i < first + count; ++i) {
    if (fibres[i].state != fibres[first].state) fputs("threads diverged at a barrier\n", stderr), abort();
  }
  return fibres[first].state;
}

// A warp gets as far ahead of the others as it may: all the way to the next barrier.
inline void run_warp(int first) {
  for (;;) {
    for (int i = 0; i < 32; ++i) resume(first + (backwards ? 31 - i : i));
    if (common_state(first, 32) != State::kAtShuffle) return;
    for (int i = first; i < first + 32; ++i) fibres[i].received = fibres[fibres[i].partner].offered;
  }
}

inline void run_grid(dim3 grid, int threads) {
  for (static int started = 0; started < threads; ++started) start(started);
  backwards = !backwards, gridDim = grid;
  for (unsigned i = 0, blocks = grid.x * grid.y; i < blocks; ++i) {
    const unsigned block = backwards ? blocks - 1 - i : i;
    blockIdx = {block % grid.x, block / grid.x};
    do {
      for (int first = 0; first < threads; first += 32) run_warp(backwards ? threads - 32 - first : first);
    } while (common_state(0, threads) != State::kDone);
  }
}

template <typename... Parameters, size_t... i>
void call(void (*function)(Parameters...), void** arguments, std::index_sequence<i...>) {
  function(*static_cast<Parameters*>(arguments[i])...);
}

inline float half_to_float(uint16_t half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                    : ldexpf(fraction, -24);
  return half >> 15 ? -size : size;
}

inline uint32_t float_to_half(float value) {
  const uint32_t sign = std::signbit(value) << 15;
  const float size = fabsf(value);
  if (!(size < 65520)) return sign | (size == size ? 0x7c00 : 0x7fff);
  const int exponent = size < 0x1p-14f ? -14 : ilogbf(size);
  return sign | (((exponent + 14) << 10) + static_cast<int>(nearbyintf(ldexpf(size, 10 - exponent))));
}

inline uint32_t float_to_bfloat(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}

}  // namespace stand_in

inline void __syncthreads() { stand_in::pause(stand_in::State::kAtBarrier); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  stand_in::Fibre& self = stand_in::fibres[threadIdx.x];
  self.offered = value, self.partner = threadIdx.x ^ distance;
  stand_in::pause(stand_in::State::kAtShuffle);
  return self.received;
}

inline int __reduce_add_sync(unsigned lanes, int value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(lanes, value, distance);
  return value;
}

inline int atomicAdd(int* to, int value) { return std::exchange(*to, *to + value); }

inline float __fmul_rn(float a, float b) { return a * b; }

inline void __stwb(float4* to, float4 value) { *to = value; }

inline uint32_t __float_as_uint(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float __uint_as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

enum cudaError_t { cudaSuccess };
using cudaStream_t = void*;
struct cudaFuncAttributes {};

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <typename Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) { return cudaSuccess; }

template <typename... Parameters>
cudaError_t cudaLaunchKernel(void (*function)(Parameters...), dim3 grid, dim3 block, void** arguments, size_t,
                             cudaStream_t) {
  stand_in::kernel = [=] { stand_in::call(function, arguments, std::index_sequence_for<Parameters...>()); };
  stand_in::run_grid(grid, block.x);
  return cudaSuccess;
}
