// Row statistics. A row of one slice is finished by its own block, and any other by a second launch.
#pragma once

#include "partials.cuh"

namespace stepdiv {

struct StatsCall {
  Rows logits;
  const int64_t* tokens;
  Scale scale;
  int k, slices, tiles;
  float *partials, *out;
  SavedRow* saved;

  DEVICE float* partials_of(int64_t r, int slice) const { return partials + (r * slices + slice) * (kPartialWords + k); }
};

DEVICE void finish_row(const StatsCall& call, int64_t r, const Partial& whole, float scale) {
  write_stats(whole, call.partials_of(r, 0), call.slices, call.k, scale, row_of(call.logits, r, kRun),
              call.tokens ? call.tokens[r] : kPadding, call.out + r, call.logits.count);
  if (threadIdx.x != 0 || !call.saved) return;
  const SavedRow saved = {whole.top, whole.n, whole.e, whole.mean * scale, whole.spread / whole.e * scale * scale};
  call.saved[r] = whole.broken() ? SavedRow{NAN, NAN, NAN, NAN, NAN} : saved;
}

__global__ __launch_bounds__(kThreads, 4) void slice_stats(StatsCall call) {
  const int64_t r = blockIdx.x;
  const float scale = call.scale.of(r);
  if (scale == 0) {
    if (blockIdx.y == 0 && threadIdx.x < kStats) call.out[threadIdx.x * call.logits.count + r] = 0;
    return;
  }
  const Row row = row_of(call.logits, r, shared_run(call.logits.dtype));
  float* mine = call.partials_of(r, blockIdx.y);
  reduce_slice(row, own_slice(row.width, call.tiles), scale * kLog2EFloat, call.k, mine);
  if (call.slices > 1) return;
  __syncthreads();
  finish_row(call, r, Partial(*reinterpret_cast<const Partial*>(mine)), scale);
}

__global__ __launch_bounds__(kThreads, 2) void finish_stats(StatsCall call) {
  const int64_t r = blockIdx.x;
  const float scale = call.scale.of(r);
  if (scale == 0) return;
  finish_row(call, r, merge_slices(call.partials_of(r, 0), call.slices, call.k, scale * kLog2EFloat), scale);
}

}  // namespace stepdiv
