// Turns the sums of closed steps into ln p, with a block for each row, as kernels/closing.py does.
#pragma once

#include "block.cuh"

namespace stepdiv {

// Sums and ln p are always contiguous float32. A compiler that does not know that keeps an offset
// for each of a thread's entries across the loop, which spills on sm_100.
DEVICE Row floats_of(const Rows& rows) {
  return {const_cast<char*>(rows.row(blockIdx.x)), kFloat32, sizeof(float), rows.width, kFloatRun};
}

__global__ __launch_bounds__(kThreads, 2) void log_normalise(Rows sums, Rows out) {
  const Row row = floats_of(sums), to = floats_of(out);
  const int tiles = (row.width + kTile - 1) / kTile;
  float x[kOwn];
  Values<1> mine{};
  for (int tile = 0; tile < tiles; ++tile) {
    load_tile(row, tile, x);
    float of_tile = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) of_tile += x[i] < 0 ? 0 : x[i];  // the padding is -inf, and a NaN must stay
    mine.at[0] += of_tile;
  }
  const float total = sum_across_block(mine).at[0];
  for (int tile = 0; tile < tiles; ++tile) {
    load_tile(row, tile, x);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) x[i] = total > 0 ? logf(fmaxf(x[i] / total, FLT_MIN)) : NAN;
    store_tile(to, tile, x);
  }
}

}  // namespace stepdiv
