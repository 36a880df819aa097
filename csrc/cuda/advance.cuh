// A tracker's whole update in one launch: it commits the logits that the launch before observed,
// and then observes the new ones. kernels/advance.py explains why no block waits for another.
#pragma once

#include "partials.cuh"

namespace stepdiv {

DEVICE int32_t narrow(int64_t value) { return value < INT32_MIN ? INT32_MIN : value > INT32_MAX ? INT32_MAX : value; }

DEVICE void accumulate(const Row& row, Slice slice, const Partial& whole, float rate, float weight,
                       bool overwrite, const Row& sums) {
  const float factor = whole.broken() ? NAN : weight / whole.e;
  for (int tile = slice.first; tile < slice.last; ++tile) {
    float x[kOwn], total[kOwn] = {};
    if (!overwrite) load_tile(sums, tile, total);
    if (weight > 0) {
      load_tile(row, tile, x);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        // Squaring a scaled root reaches probabilities that one exponential would flush to 0.
        const float root = x[i] > kMasked ? power_of_two((x[i] - whole.top) * (rate / 2)) * (1 << kSumShift / 2) : 0;
        total[i] += root * root * factor;
      }
    }
    store_tile(sums, tile, total);
  }
}

__global__ __launch_bounds__(kThreads, 2) void advance(TrackerState t, Batch batch, int tiles) {
  const int64_t r = blockIdx.x, slot = batch.rows ? batch.rows[r] : r;
  const int part = blockIdx.y, k = t.confidence_k;
  Record& record = batch.records[r];
  const bool leader = threadIdx.x == 0;
  if (slot < 0 || slot >= t.slots - 1) {
    if (leader && part == 0) record.slot = narrow(slot);
    return;
  }

  int32_t* own_fields = t.fields + part * t.slots + slot;
  int32_t field[kFields];
#pragma unroll
  for (int i = 0; i < kFields; ++i) field[i] = own_fields[i * t.slices * t.slots];
  const int32_t new_token = narrow(batch.tokens ? batch.tokens[r * batch.token_stride] : kPadding);
  const int32_t new_flags = batch.flags ? batch.flags[r] : int{kChosen};
  const bool stashed = field[kWaiting] == kNextLaunch;
  const bool ready = stashed || (batch.late && field[kWaiting] == kItsToken);
  const int32_t token = stashed ? field[kToken] : new_token;

  const float scale = t.scale, rate = scale * kLog2EFloat;
  const int run = shared_run(t.pending_dtype, batch.logits.dtype);
  const Row pending = row_of(t.pending, t.pending_dtype, t.width, slot, run);
  const int64_t half = t.slices * (kPartialWords + k);
  const Slice slice = own_slice(t.width, tiles);

  if (ready && token != kPadding && field[kRuleState] != kEnded) {
    const Move move = follow_rule(t, field[kRuleState], token, stashed ? field[kFlags] : new_flags);
    field[kRuleState] = move.rule_state;
    if (move.opens) ++field[kStep], field[kTokensInStep] = 0;
    const bool first = field[kTokensInStep]++ == 0;

    const float* observed = t.partials + (slot * 2 + field[kParity]) * half;
    const Partial whole = merge_slices(observed, t.slices, k, rate);
    const int64_t step = slot * t.depth + field[kStep] % static_cast<int>(t.depth);
    for (int c = 0; c < t.classes; ++c) {
      const float weight = move.include ? t.weights[c * t.width + token] : 0;
      const Row sums = row_of(t.sums, kFloat32, t.width, step * t.classes + c, run);
      if (weight > 0 || first) accumulate(pending, slice, whole, rate, weight, first, sums);
    }

    // The token's logit is about to be overwritten, so the block that owns it reports.
    if (part == (token >= 0 && token < t.width ? token / (tiles * kTile) : 0)) {
      if (leader) {
        record.slot = slot, record.token = token, record.step = field[kStep];
        record.stamp = 2 * batch.launch + move.include;
      }
      write_stats(whole, observed, t.slices, k, scale, pending, token, record.stats, 1);
    }
  } else if (leader && part == 0) {
    record.slot = -1;
  }

  __syncthreads();  // every thread has read the old fields and the old logits
  field[kWaiting] = kNothing;
  if (batch.logits.data && field[kRuleState] != kEnded) {
    field[kParity] ^= 1;
    field[kWaiting] = batch.late ? kItsToken : kNextLaunch;
    float* out = t.partials + (slot * 2 + field[kParity]) * half + part * (kPartialWords + k);
    reduce_slice(row_of(batch.logits, r, run), slice, rate, k, out, pending);
  }
  field[kToken] = new_token, field[kFlags] = new_flags;
  if (!leader) return;
#pragma unroll
  for (int i = 0; i < kFields; ++i) own_fields[i * t.slices * t.slots] = field[i];
}

}  // namespace stepdiv
