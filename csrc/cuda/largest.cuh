// A block's k largest values, for k up to kThreads, at a cost that hardly depends on their order.
//
// The k-th largest of the threads' maxima is a floor that few values are above. If more than k are,
// the k-th largest of those few is the true one.
#pragma once

#include "block.cuh"

namespace stepdiv {

constexpr uint32_t kSignBit = 0x80000000;

// Keys are unsigned numbers in the same order as their floats.
DEVICE uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits & kSignBit ? ~bits : bits | kSignBit;
}

DEVICE float value_of(uint32_t key) { return __uint_as_float(key & kSignBit ? key ^ kSignBit : ~key); }

// The k-th largest of the values, or any floor that exactly k of them reach. The first warp finds
// it by bisection.
DEVICE float floor_of_largest(const float* values, int count, int k) {
  uint32_t held[kThreads / kWarp], found = 0;
#pragma unroll
  for (int i = 0; i < kThreads / kWarp; ++i) {
    const int j = i * kWarp + threadIdx.x;
    held[i] = j < count ? key_of(values[j]) : 0;
  }
#pragma unroll 1
  for (uint32_t bit = kSignBit; bit > 0; bit /= 2) {
    const uint32_t trial = found | bit;
    int reach = 0;
#pragma unroll
    for (int i = 0; i < kThreads / kWarp; ++i) reach += held[i] >= trial;
#pragma unroll 1
    for (int j = kThreads + threadIdx.x; j < count; j += kWarp) reach += key_of(values[j]) >= trial;
    reach = __reduce_add_sync(kAllLanes, reach);
    if (reach >= k) found = trial;
    if (reach == k) break;
  }
  return found > key_of(-INFINITY) ? value_of(found) : -INFINITY;  // the keys below are NaNs
}

// Gives each of the first k threads one of the k largest of every thread's `x` and `kept`, in an
// order that varies from run to run. The other threads get -inf.
DEVICE float keep_largest(const float (&x)[kOwn], float kept, int k) {
  __shared__ float candidates[kTile + kThreads], shared_floor;
  __shared__ int shared_count;
  float top = kept, floor;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) top = fmaxf(top, x[i]);
  candidates[threadIdx.x] = top;
  int count = kThreads;
  do {
    __syncthreads();
    if (threadIdx.x < kWarp) {
      floor = floor_of_largest(candidates, count, k);
      if (threadIdx.x == 0) shared_floor = floor, shared_count = 0;
    }
    __syncthreads();
    floor = shared_floor;
    if (top > floor) {
      int above = kept > floor;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) above += x[i] > floor;
      float* next = candidates + atomicAdd(&shared_count, above);
      if (kept > floor) *next++ = kept;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (x[i] > floor) *next++ = x[i];
      }
    }
    __syncthreads();
    count = shared_count;
  } while (count > k);
  return threadIdx.x < count ? candidates[threadIdx.x] : threadIdx.x < k ? floor : -INFINITY;
}

// Sorts the first k threads' values, so that their sum has the same bits on every run.
DEVICE float in_order(float value, int k) {
  __shared__ float given[kThreads], sorted[kThreads];
  given[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < k) {
    int rank = 0;
    for (int j = 0; j < k; ++j) rank += given[j] > value || (given[j] == value && j < threadIdx.x);
    sorted[rank] = value;
  }
  __syncthreads();
  return threadIdx.x < k ? sorted[threadIdx.x] : value;
}

}  // namespace stepdiv
