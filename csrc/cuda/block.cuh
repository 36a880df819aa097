// What a block of threads does together: reading a tile of a row, and reducing across threads.
#pragma once

#include <cuda_runtime.h>

#include <cfloat>
#include <cmath>

#include "../layout.h"

#define DEVICE __device__ __forceinline__

namespace stepdiv {

constexpr int kThreads = 256;
constexpr int kTile = 4096;   // SLICE in stepdiv/core/ops/state.py
constexpr int kRun = 8;       // adjacent entries: 16 bytes of bfloat16
constexpr int kFloatRun = 4;  // and of float32
constexpr int kOwn = kTile / kThreads;
constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr float kLog2EFloat = kLog2E, kLn2 = 1 / kLog2E;
constexpr float kShrink = 0x1p-32f;  // sums of logits are kept times this, so that they cannot overflow

// 2^x by the special function unit, to about 2 units in the last place. Subnormals become 0.
DEVICE float power_of_two(float x) {
#ifdef __CUDACC__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return x < -126 ? 0 : exp2f(x);
#endif
}

// log2 x by the same unit, to about 2^-22.
DEVICE float log_two(float x) {
#ifdef __CUDACC__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return log2f(x);
#endif
}

// a / b to about 2 units in the last place.
DEVICE float quotient(float a, float b) {
#ifdef __CUDACC__
  asm("div.approx.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a / b;
#endif
}

DEVICE float widen(uint32_t half, int dtype) {
  if (dtype == kBfloat16) return __uint_as_float(half << 16);
#ifdef __CUDACC__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(half)));
  return value;
#else
  return stand_in::half_to_float(half);
#endif
}

// Two values rounded to 16 bits, with the first in the low half.
DEVICE uint32_t pack(float first, float second, int dtype) {
#ifdef __CUDACC__
  uint32_t word;
  if (dtype == kBfloat16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
#else
  const auto round = dtype == kBfloat16 ? stand_in::float_to_bfloat : stand_in::float_to_half;
  return round(first) | round(second) << 16;
#endif
}

struct Row {
  char* data;
  int dtype;
  int64_t stride;  // in bytes
  int64_t width;
  int run;  // how many adjacent entries of a tile a thread owns

  DEVICE char* at(int64_t i) const { return data + i * stride; }

  DEVICE float read(const char* from) const {
    if (dtype == kFloat32) return *reinterpret_cast<const float*>(from);
    return widen(*reinterpret_cast<const uint16_t*>(from), dtype);
  }

  DEVICE void write(char* to, float value) const {
    if (dtype == kFloat32) *reinterpret_cast<float*>(to) = value;
    else *reinterpret_cast<uint16_t*>(to) = pack(value, 0, dtype);
  }

  DEVICE bool aligned() const {
    return stride == (dtype == kFloat32 ? 4 : 2) && reinterpret_cast<uintptr_t>(data) % 16 == 0;
  }
};

// The run of rows whose tiles meet in a thread. With the longer one, a warp's load or store of
// float32 uses only half of each 32-byte sector that it touches.
template <typename... Dtypes>
DEVICE int shared_run(Dtypes... dtypes) {
  return (... && (dtypes == kFloat32)) ? kFloatRun : kRun;
}

DEVICE Row row_of(const Rows& rows, int64_t r, int run) {
  return {const_cast<char*>(rows.row(r)), rows.dtype, rows.column_stride * rows.item_size(), rows.width, run};
}

// Row r of a contiguous array.
DEVICE Row row_of(void* values, int dtype, int64_t width, int64_t r, int run) {
  const int size = dtype == kFloat32 ? 4 : 2;
  return {static_cast<char*>(values) + r * width * size, dtype, size, width, run};
}

// Where in a tile this thread's i-th entry is.
DEVICE int own_column(int i, int run) {
  const int in_run = i & (run - 1);
  return (i - in_run) * kThreads + threadIdx.x * run + in_run;
}

template <int dtype>
DEVICE void load_halves(const uint16_t* from, float (&x)[kOwn]) {
#pragma unroll
  for (int i = 0; i < kOwn; i += kRun) {
    const uint4 packed = *reinterpret_cast<const uint4*>(from + own_column(i, kRun));
    const uint32_t words[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int j = 0; j < kRun; ++j) x[i + j] = widen(j % 2 ? words[j / 2] >> 16 : words[j / 2] & 0xffff, dtype);
  }
}

// This thread's entries of a tile, with -inf past the end of the row.
DEVICE void load_tile(const Row& row, int tile, float (&x)[kOwn]) {
  const int64_t start = int64_t{tile} * kTile;
  if (!row.aligned() || start + kTile > row.width) {
    const int left = row.width - start < kTile ? row.width - start : kTile;
#pragma unroll
    for (int i = 0; i < kOwn; i += kFloatRun) {
      const int column = own_column(i, row.run);
      const char* from = row.at(start + column);
#pragma unroll
      for (int j = 0; j < kFloatRun; ++j, from += row.stride) x[i + j] = column + j < left ? row.read(from) : -INFINITY;
    }
  } else if (row.dtype == kFloat32) {
#pragma unroll
    for (int i = 0; i < kOwn; i += kFloatRun) {
      const float4 four = *reinterpret_cast<const float4*>(row.data + 4 * (start + own_column(i, row.run)));
      x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
    }
  } else if (row.dtype == kBfloat16) {
    load_halves<kBfloat16>(reinterpret_cast<const uint16_t*>(row.data) + start, x);
  } else {
    load_halves<kFloat16>(reinterpret_cast<const uint16_t*>(row.data) + start, x);
  }
}

template <int dtype>
DEVICE void store_halves(uint16_t* to, const float (&x)[kOwn]) {
#pragma unroll
  for (int i = 0; i < kOwn; i += kRun) {
    *reinterpret_cast<uint4*>(to + own_column(i, kRun)) = {
        pack(x[i], x[i + 1], dtype), pack(x[i + 2], x[i + 3], dtype), pack(x[i + 4], x[i + 5], dtype),
        pack(x[i + 6], x[i + 7], dtype)};
  }
}

DEVICE void store_tile(const Row& row, int tile, const float (&x)[kOwn]) {
  const int64_t start = int64_t{tile} * kTile;
  if (!row.aligned() || start + kTile > row.width) {
    const int left = row.width - start < kTile ? row.width - start : kTile;
#pragma unroll
    for (int i = 0; i < kOwn; i += kFloatRun) {
      const int column = own_column(i, row.run);
      char* to = row.at(start + column);
#pragma unroll
      for (int j = 0; j < kFloatRun; ++j, to += row.stride) {
        if (column + j < left) row.write(to, x[i + j]);
      }
    }
  } else if (row.dtype == kFloat32) {
#pragma unroll
    for (int i = 0; i < kOwn; i += kFloatRun) {
      char* to = row.data + 4 * (start + own_column(i, row.run));
      // nvcc may split a plain assignment into four stores, to share them with the first branch.
      __stwb(reinterpret_cast<float4*>(to), float4{x[i], x[i + 1], x[i + 2], x[i + 3]});
    }
  } else if (row.dtype == kBfloat16) {
    store_halves<kBfloat16>(reinterpret_cast<uint16_t*>(row.data) + start, x);
  } else {
    store_halves<kFloat16>(reinterpret_cast<uint16_t*>(row.data) + start, x);
  }
}

// The tiles of a row that this block owns.
struct Slice {
  int first, last;
};

DEVICE Slice own_slice(int64_t width, int tiles) {
  const int first = blockIdx.y * tiles, all = (width + kTile - 1) / kTile;
  return {first, first + tiles < all ? first + tiles : all};
}

template <int N>
struct Values {
  float at[N];
};

// Combines the values of all the threads, always in the same order, and gives each the result.
// One warp does it for all, since a shuffle in every warp would cost as much as a tile's arithmetic.
template <int N, typename Combine>
DEVICE Values<N> across_block(Values<N> mine, Combine combine) {
  __shared__ float offered[N][kThreads];
  __shared__ Values<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) offered[i][threadIdx.x] = mine.at[i];
  __syncthreads();
  if (threadIdx.x < kWarp) {
    Values<N> other;
#pragma unroll
    for (int warp = 1; warp < kThreads / kWarp; ++warp) {
#pragma unroll
      for (int i = 0; i < N; ++i) other.at[i] = offered[i][warp * kWarp + threadIdx.x];
      mine = combine(mine, other);
    }
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) other.at[i] = __shfl_xor_sync(kAllLanes, mine.at[i], distance);
      mine = combine(mine, other);
    }
    if (threadIdx.x == 0) result = mine;
  }
  __syncthreads();
  return result;
}

template <int N>
DEVICE Values<N> sum_across_block(Values<N> mine) {
  return across_block(mine, [](Values<N> a, const Values<N>& b) {
#pragma unroll
    for (int i = 0; i < N; ++i) a.at[i] += b.at[i];
    return a;
  });
}

}  // namespace stepdiv
