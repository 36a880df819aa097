// Row statistics in pieces that merge: a thread's entries, a block's slice, the row.
// kernels/partials.py has the derivation. A NaN or +inf makes `d` NaN.
#pragma once

#include "block.cuh"

namespace stepdiv {

constexpr int kPartialWords = 8;      // a slice's top k follow them
constexpr float kShrink = 0x1p-32f;   // Σ d is kept times this, so that it cannot overflow

struct Partial {
  float top = kMasked, n = 0, e = 0, mean = 0, spread = 0, d = 0, second = kMasked;

  DEVICE bool broken() const { return !(n > 0 && d == d); }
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

// Writes the k largest unmasked values, or -inf, to `out`. `each(visit)` shows a thread its own.
template <typename Each>
DEVICE void select_largest(Each each, int k, float* out) {
  const auto combine = [](Values<2> a, Values<2> b) {  // the larger value, and its copies
    return a.at[0] == b.at[0] ? Values<2>{{a.at[0], a.at[1] + b.at[1]}} : a.at[0] > b.at[0] ? a : b;
  };
  Values<2> own{{INFINITY, 0}}, best = own;
  for (int filled = 0; filled < k;) {
    if (own.at[0] == best.at[0]) {
      own = {{-INFINITY, 0}};
      each([&](float x) {
        if (x > kMasked && x < best.at[0]) own = combine(own, {{x, 1}});
      });
    }
    best = across_block(own, combine);
    const int end = best.at[1] > 0 ? fminf(filled + best.at[1], k) : k;
    if (filled + threadIdx.x < end) out[filled + threadIdx.x] = best.at[0];
    filled = end;
  }
}

// Writes this block's partial to `out`, and its entries to `copy` if that is set.
DEVICE void reduce_slice(const Row& row, Slice slice, float rate, int k, float* out, float* copy) {
  Partial own;
  float ed = 0, edd = 0, x[kOwn];
  for (int tile = slice.first; tile < slice.last; ++tile) {
    load_tile(row, tile, x);
    if (copy) store_tile(copy, row.width, tile, x);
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

  const auto each = [&](auto visit) {
    for (int tile = slice.first; tile < slice.last; ++tile) {
      load_tile(row, tile, x);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) visit(x[i]);
    }
  };
  select_largest(each, k, out + kPartialWords);
}

// Finishes a row whose slices merged to `whole`.
DEVICE void write_stats(const Partial& whole, const float* partials, int slices, int k, float scale,
                        const Row& row, int64_t token, float* out, int64_t out_stride) {
  float top_mean = 0;
  if (k > 0) {
    __shared__ float kept[kThreads];
    const auto each = [&](auto visit) {
      for (int i = threadIdx.x; i < slices * k; i += kThreads)
        visit(partials[i / k * (kPartialWords + k) + kPartialWords + i % k]);
    };
    select_largest(each, k, kept);
    __syncthreads();
    const bool real = threadIdx.x < k && kept[threadIdx.x] > kMasked;
    top_mean = sum_across_block(Values<1>{{real ? (kept[threadIdx.x] - whole.top) / fminf(whole.n, k) : 0}}).at[0];
  }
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
