// Divergences between two rows whose partials are known. kernels/divergences.py has the terms.
#pragma once

#include "partials.cuh"

namespace stepdiv {

enum PairSum : int { kSumKl, kSumReverseKl, kSumJs, kSumSquares, kSumPq, kSumPp, kSumQq, kPairSums };

struct PairMemory {
  float *p, *q, *sums;  // each [rows, slices, kPartialWords]
};

__global__ __launch_bounds__(kThreads, 2) void slice_divergences(Rows p_rows, Rows q_rows, int tiles,
                                                              PairMemory memory) {
  const int64_t r = blockIdx.x, mine = r * gridDim.y * kPartialWords;
  const Partial p_whole = merge_slices(memory.p + mine, gridDim.y, 0, kLog2EFloat);
  const Partial q_whole = merge_slices(memory.q + mine, gridDim.y, 0, kLog2EFloat);
  const float p_norm = 1 / sqrtf(p_whole.e), q_norm = 1 / sqrtf(q_whole.e);
  const float log_ratio = logf(p_whole.e / q_whole.e);
  const Row p_row = row_of(p_rows, r), q_row = row_of(q_rows, r);
  const Slice slice = own_slice(p_row.width, tiles);

  Values<kPairSums> sums{};
  for (int tile = slice.first; tile < slice.last; ++tile) {
    float x[kOwn], y[kOwn], part[kPairSums] = {};
    load_tile(p_row, tile, x);
    load_tile(q_row, tile, y);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const bool p_live = x[i] > kMasked, q_live = y[i] > kMasked;
      const float dx = p_live ? x[i] - p_whole.top : 0, dy = q_live ? y[i] - q_whole.top : 0;
      const float a = p_live ? power_of_two(dx * (kLog2EFloat / 2)) * p_norm : 0;
      const float b = q_live ? power_of_two(dy * (kLog2EFloat / 2)) * q_norm : 0;
      const float p = a * a, q = b * b, gap = dx - dy - log_ratio;
      // Whichever way the compiler fuses these, equal rows must give exactly 0.
      const float apart = a == b ? 0 : a - b, excess = apart * (a + b);
      const float s = __fdividef(fminf(a, b), fmaxf(fmaxf(a, b), 1e-30f));
      float above = js_above(0), below = js_below(0);
#pragma unroll
      for (int term = 1; term < kJsTerms; ++term)
        above = above * s + js_above(term), below = below * s + js_below(term);
      part[kSumKl] += p_live && !q_live ? INFINITY : p * gap - excess;
      part[kSumReverseKl] += q_live && !p_live ? INFINITY : excess - q * gap;
      part[kSumJs] += apart * apart * __fdividef(above, below);
      part[kSumSquares] += apart * apart;
      part[kSumPq] += p * q, part[kSumPp] += p * p, part[kSumQq] += q * q;
    }
#pragma unroll
    for (int i = 0; i < kPairSums; ++i) sums.at[i] += part[i];
  }
  sums = sum_across_block(sums);
  if (threadIdx.x == 0) *reinterpret_cast<Values<kPairSums>*>(memory.sums + mine + blockIdx.y * kPartialWords) = sums;
}

__global__ __launch_bounds__(kThreads, 2) void finish_divergences(int slices, PairMemory memory, float* out) {
  const int64_t r = blockIdx.x, mine = r * slices * kPartialWords, rows = gridDim.x;
  const Partial p = merge_slices(memory.p + mine, slices, 0, kLog2EFloat);
  const Partial q = merge_slices(memory.q + mine, slices, 0, kLog2EFloat);
  Values<kPairSums> sums{};
  if (threadIdx.x < slices)
    sums = *reinterpret_cast<const Values<kPairSums>*>(memory.sums + mine + threadIdx.x * kPartialWords);
  sums = sum_across_block(sums);
  if (threadIdx.x != 0) return;

  const auto write = [&](Measure measure, float value) {
    out[measure * rows + r] = p.broken() || q.broken() ? NAN : value;
  };
  write(kKl, fmaxf(sums.at[kSumKl], 0));
  write(kReverseKl, fmaxf(sums.at[kSumReverseKl], 0));
  write(kJs, fminf(sums.at[kSumJs], kJsCeiling));
  write(kHellinger, fminf(sqrtf(sums.at[kSumSquares] / 2), 1));
  write(kCosine, fminf(sums.at[kSumPq] / sqrtf(sums.at[kSumPp] * sums.at[kSumQq]), 1));
  write(kEntropyDiff, (logf(q.e) - q.mean) - (logf(p.e) - p.mean));
}

}  // namespace stepdiv
