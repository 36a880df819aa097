// Row statistics. A row of one slice is finished by its own block, and any other by a second launch.
#pragma once

#include "partials.cuh"

namespace stepdiv {

// Without `out`, only the partials are written.
__global__ __launch_bounds__(kThreads, 4) void slice_stats(Rows logits, int tiles, const int64_t* tokens,
                                                        float scale, int k, float* partials, float* out) {
  const int64_t r = blockIdx.x;
  const Row row = row_of(logits, r);
  float* mine = partials + (r * gridDim.y + blockIdx.y) * (kPartialWords + k);
  reduce_slice(row, own_slice(row.width, tiles), scale * kLog2EFloat, k, mine, nullptr);
  if (!out || gridDim.y > 1) return;
  __syncthreads();
  const Partial whole = *reinterpret_cast<const Partial*>(mine);
  write_stats(whole, mine, 1, k, scale, row, tokens ? tokens[r] : kPadding, out + r, logits.count);
}

__global__ __launch_bounds__(kThreads, 2) void finish_stats(Rows logits, int slices, const int64_t* tokens,
                                                         float scale, int k, float* partials, float* out) {
  const int64_t r = blockIdx.x;
  const float* mine = partials + r * slices * (kPartialWords + k);
  write_stats(merge_slices(mine, slices, k, scale * kLog2EFloat), mine, slices, k, scale, row_of(logits, r),
              tokens ? tokens[r] : kPadding, out + r, logits.count);
}

}  // namespace stepdiv
