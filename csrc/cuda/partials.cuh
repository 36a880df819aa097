// Row statistics in pieces that merge: a thread's entries, a block's slice, the row.
// kernels/partials.py has the derivation. A NaN or +inf makes `d` NaN.
#pragma once

#include "largest.cuh"

namespace stepdiv {

constexpr int kPartialWords = 8;  // a slice's top k follow them

struct Partial {
  float top = kMasked, n = 0, e = 0, mean = 0, spread = 0, d = 0, second = kMasked;

  DEVICE bool broken() const { return !(n > 0 && d == d && e == e); }
};

DEVICE Partial merge(const Partial& own, float rate) {
  const Values<2> two = across_block(Values<2>{{own.top, own.second}}, [](Values<2> a, Values<2> b) {
    return Values<2>{{fmaxf(a.at[0], b.at[0]), fmaxf(fminf(a.at[0], b.at[0]), fmaxf(a.at[1], b.at[1]))}};
  });
  const float shift = own.top - two.at[0], share = power_of_two(shift * rate), mass = share * own.e;
  const Values<4> sums =
      sum_across_block(Values<4>{{own.n, mass, mass * (own.mean + shift), own.d + own.n * kShrink * shift}});
  const float mean = sums.at[2] / fmaxf(sums.at[1], 0.5f);  // Σ e is at least 1, or all is masked
  const float off = own.mean + shift - mean;
  const float spread = sum_across_block(Values<1>{{share * own.spread + mass * off * off}}).at[0];
  return {two.at[0], sums.at[0], sums.at[1], mean, spread, sums.at[3], two.at[1]};
}

DEVICE Partial merge_slices(const float* partials, int slices, int k, float rate) {
  Partial own;
  if (threadIdx.x < slices) own = *reinterpret_cast<const Partial*>(partials + threadIdx.x * (kPartialWords + k));
  return merge(own, rate);
}

// Writes this block's partial to `out`, and its entries to `copy` if that has memory.
DEVICE void reduce_slice(const Row& row, Slice slice, float rate, int k, float* out, const Row& copy = {}) {
  Partial own;
  float ed = 0, edd = 0, kept = -INFINITY;
  for (int tile = slice.first; tile < slice.last; ++tile) {
    float x[kOwn];
    load_tile(row, tile, x);
    if (copy.data) store_tile(copy, tile, x);
    if (k > 0) kept = keep_largest(x, kept, k);
    float top = own.top, low = x[0];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      own.second = fmaxf(own.second, fminf(top, x[i]));
      top = fmaxf(top, x[i]), low = fminf(low, x[i]);
    }
    float n = kOwn, e = 0, new_ed = 0, new_edd = 0, d = 0;
    const auto add = [&](float value) {
      const float dx = value - top, ex = power_of_two(dx * rate), exd = ex * dx;
      e += ex, new_ed += exd, new_edd += exd * dx, d += dx * kShrink;
    };
    if (low > kMasked) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) add(x[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (x[i] <= kMasked) --n;
        else add(x[i]);
      }
    }
    const float shift = own.top - top, share = power_of_two(shift * rate), moved = share * shift;
    edd = share * edd + 2 * moved * ed + moved * shift * own.e + new_edd;
    ed = share * ed + moved * own.e + new_ed;
    own.e = share * own.e + e;
    own.d += own.n * kShrink * shift + d;
    own.n += n, own.top = top;
  }
  own.mean = ed / fmaxf(own.e, 0.5f);
  own.spread = edd - own.mean * ed;
  const Partial whole = merge(own, rate);
  if (threadIdx.x == 0) *reinterpret_cast<Partial*>(out) = whole;
  if (threadIdx.x < k) out[kPartialWords + threadIdx.x] = kept;
}

// The mean of the row's k largest unmasked entries, less its largest.
DEVICE float mean_of_largest(const Partial& whole, const float* partials, int slices, int k) {
  float kept = -INFINITY;
  for (int start = 0; start < slices * k; start += kTile) {
    float x[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const unsigned j = start + i * kThreads + threadIdx.x;
      x[i] = j < slices * k ? partials[j + (j / k + 1) * kPartialWords] : -INFINITY;
    }
    kept = keep_largest(x, kept, k);
  }
  kept = in_order(kept, k);
  return sum_across_block(Values<1>{{kept > kMasked ? (kept - whole.top) / fminf(whole.n, k) : 0}}).at[0];
}

// Finishes a row whose slices merged to `whole`.
DEVICE void write_stats(const Partial& whole, const float* partials, int slices, int k, float scale,
                        const Row& row, int64_t token, float* out, int64_t out_stride) {
  const float top_mean = k > 0 ? mean_of_largest(whole, partials, slices, k) : 0;
  if (threadIdx.x != 0) return;

  const float log_sum = logf(whole.e);
  float logprob = token == kPadding ? 0 : NAN;
  if (token >= 0 && token < row.width) {
    const float x = row.read(row.at(token));
    logprob = x > kMasked ? (x - whole.top) * scale - log_sum : -INFINITY;
  }
  const float runner_up = whole.second > kMasked ? expf((whole.second - whole.top) * scale) : 0;
  const auto write = [&](Stat stat, float value) { out[stat * out_stride] = whole.broken() ? NAN : value; };
  write(kLogsumexp, whole.top * scale + log_sum);
  write(kEntropy, log_sum - whole.mean * scale);
  write(kVarentropy, fmaxf(whole.spread / whole.e * scale * scale, 0));
  write(kSelfCertainty, fmaxf(log_sum - whole.d / whole.n * scale / kShrink - logf(whole.n), 0));
  write(kMaxLogprob, 0 - log_sum);
  write(kMargin, (1 - runner_up) / whole.e);
  write(kLogprob, logprob);
  write(kTopKConfidence, log_sum - top_mean * scale);
}

}  // namespace stepdiv
