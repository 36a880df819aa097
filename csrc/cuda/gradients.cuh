// The backward passes, with a block for each slice of each row. stepdiv/core/ops/gradients.py has
// the formulas.
#pragma once

#include "block.cuh"

namespace stepdiv {

constexpr int kDense = kSelfCertainty + 1;  // the statistics whose weights come before the tokens'

DEVICE void write_zeros(const Row& out, Slice slice) {
  const float zeros[kOwn] = {};
  for (int tile = slice.first; tile < slice.last; ++tile) store_tile(out, tile, zeros);
}

struct StatsBackwardCall {
  Rows logits, out;
  const SavedRow* saved;
  const float* weights;   // [rows, kDense + count]
  const int64_t* tokens;  // [rows, count]
  Scale scale;
  int count, tiles;
};

// The gradient by an entry, where `spike` is the weight on its own logprob.
struct StatsSlope {
  float top, scale, mean, constant, linear, square, level;

  DEVICE float operator()(float x, float spike = 0) const {
    const float power = fmaxf((x - top) * (scale * kLog2EFloat), -256), u = fmaf(power, kLn2, -mean);
    const float by_z = fmaf(power_of_two(power), fmaf(fmaf(square, u, linear), u, constant), level + spike);
    return x <= kMasked ? 0 : by_z * scale;
  }
};

// Writes the entries of this slice that tokens name once more, with their spikes, so that each is
// rounded once. A tally by column shows which tokens may have repeats. Only those look for them,
// and the first of each kind adds them up in order.
DEVICE void write_spikes(const Row& row, const Row& out, Slice slice, const StatsSlope& slope,
                         const int64_t* tokens, const float* weights, int count) {
  __shared__ int tally[kTile];
  const int64_t start = int64_t{slice.first} * kTile, end = int64_t{slice.last} * kTile;
  const auto is_own = [&](int j) {
    return weights[j] != 0 && tokens[j] >= start && tokens[j] < end && tokens[j] < row.width;
  };
#pragma unroll
  for (int i = 0; i < kOwn; ++i) tally[i * kThreads + threadIdx.x] = 0;
  __syncthreads();
  for (int j = threadIdx.x; j < count; j += kThreads) {
    if (is_own(j)) atomicAdd(&tally[tokens[j] % kTile], 1);
  }
  __syncthreads();
  for (int j = threadIdx.x; j < count; j += kThreads) {
    if (!is_own(j)) continue;
    const int64_t token = tokens[j];
    float spike = weights[j];
    bool first = true;
    if (tally[token % kTile] > 1) {
      for (int i = 0; i < count && first; ++i) {
        if (i != j && tokens[i] == token && weights[i] != 0) first = i > j, spike += weights[i];
      }
    }
    if (first) out.write(out.at(token), slope(row.read(row.at(token)), spike));
  }
}

__global__ __launch_bounds__(kThreads, 4) void stats_gradient(StatsBackwardCall call) {
  const int64_t r = blockIdx.x;
  const int run = shared_run(call.logits.dtype, call.out.dtype);
  const Row row = row_of(call.logits, r, run), out = row_of(call.out, r, run);
  const Slice slice = own_slice(row.width, call.tiles);
  const float scale = call.scale.of(r);
  if (scale == 0) return write_zeros(out, slice);

  const float *weights = call.weights + r * (kDense + call.count), *spikes = weights + kDense;
  const int64_t* tokens = call.tokens + r * call.count;
  enum { kTotal, kUsed, kOutside };
  Values<3> found{{0, threadIdx.x < kDense && weights[threadIdx.x] != 0 ? 1.0f : 0.0f, 0}};
  for (int j = threadIdx.x; j < call.count; j += kThreads) {
    const bool inside = tokens[j] >= 0 && tokens[j] < row.width;
    const bool constant = inside ? row.read(row.at(tokens[j])) <= kMasked : tokens[j] == kPadding;
    if (!constant && spikes[j] != 0) found.at[kTotal] += spikes[j], ++found.at[kUsed], found.at[kOutside] += !inside;
  }
  found = sum_across_block(found);
  if (found.at[kUsed] == 0) return write_zeros(out, slice);

  // A broken row's saved numbers are NaN, which reaches every entry that is not masked.
  const SavedRow saved = call.saved[r];
  const float spread = weights[kVarentropy], certainty = weights[kSelfCertainty];
  const StatsSlope slope = {
      saved.max,
      scale,
      saved.mean,
      (weights[kLogsumexp] + certainty - found.at[kTotal] - spread * saved.variance) / saved.sum,
      (2 * spread - weights[kEntropy]) / saved.sum,
      spread / saved.sum,
      found.at[kOutside] > 0 ? NAN : -certainty / saved.count,
  };
  for (int tile = slice.first; tile < slice.last; ++tile) {
    float x[kOwn];
    load_tile(row, tile, x);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) x[i] = slope(x[i]);
    store_tile(out, tile, x);
  }
  write_spikes(row, out, slice, slope, tokens, spikes, call.count);
}

struct SideCall {
  Rows own, other, out;
  PairOptions options;
  const SavedSide* saved;  // [rows, 2]
  const float* weights;    // [rows, kMeasures]
  float* totals;           // Σt for each slice, or null if it is known to be 0
  int side, tiles;
};

enum Terms { kReverseKlTerm, kKlTerms, kAllTerms };

// What one side's terms t are made of, with that side called p.
struct SideSlope {
  float top, other_top, norm, other_norm, rate, pivot;
  float kl, reverse_kl, js, share, other_share, hellinger, cross, square, entropy;
  bool broken;

  DEVICE SideSlope(const SideCall& call, int64_t r, float scale) {
    const int side = call.side;
    const SavedSide own = call.saved[2 * r + side], other = call.saved[2 * r + 1 - side];
    const float* weights = call.weights + r * kMeasures;
    const bool infinite = own.kl == INFINITY;
    top = own.max, other_top = other.max, rate = scale * (kLog2EFloat / 2);
    norm = 1 / sqrtf(own.sum), other_norm = 1 / sqrtf(other.sum);
    // ln(p/q) − KL is scale·(x − top − (y − pivot)), which cancels no large numbers.
    pivot = other.max + (logf(other.sum / own.sum) - (infinite ? 0 : own.kl)) / scale;
    kl = weights[kKl + side] * scale, reverse_kl = weights[kReverseKl - side];
    const float p_share = fmaxf(call.options.beta, FLT_MIN), q_share = 1 - call.options.beta;
    share = side ? q_share : p_share, other_share = side ? p_share : q_share;
    js = -weights[kJs] * share * kLn2;
    hellinger = own.hellinger == 0 ? 0 : weights[kHellinger] / (4 * own.hellinger);
    const float cosine = weights[kCosine];
    cross = cosine == 0 ? 0 : cosine / sqrtf(own.squares * other.squares);
    square = cosine == 0 ? 0 : cosine * own.cosine / own.squares;
    entropy = (side ? -scale : scale) * weights[kEntropyDiff];
    broken = own.sum != own.sum || (infinite && kl != 0);
  }

  // The product is never fused, so that equal rows have equal roots.
  DEVICE float root(float x, float top, float norm) const {
    return __fmul_rn(power_of_two(x > kMasked ? (x - top) * rate : -INFINITY), norm);
  }

  // Calls use(i, t, p) for each of this thread's entries.
  template <Terms terms, typename Use>
  DEVICE void each_term(const float (&x)[kOwn], const float (&y)[kOwn], Use use) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const float d = fmaxf(x[i], kMasked) - top, other = fmaxf(y[i], kMasked);
      const float a = root(x[i], top, norm), b = root(y[i], other_top, other_norm);
      const float p = a * a;
      float t = reverse_kl * (a - b) * (a + b);
      if (terms != kReverseKlTerm) t += p * kl * (d - (other - pivot));
      if (terms == kAllTerms) {
        const float ratio = quotient(b, a), mixture = fminf(share + other_share * ratio * ratio, FLT_MAX);
        t += p * (js * log_two(mixture) + cross * b * b - square * p) + p * entropy * d + hellinger * a * (a - b);
      }
      use(i, t, p);
    }
  }
};

// A first launch sums the terms by slice, and a second, which `writes`, needs those sums.
template <bool writes>
__global__ __launch_bounds__(kThreads, 2) void side_gradient(SideCall call) {
  const int64_t r = blockIdx.x;
  const int run = shared_run(call.own.dtype, call.other.dtype, call.out.dtype);
  const Row own = row_of(call.own, r, run), other = row_of(call.other, r, run), out = row_of(call.out, r, run);
  const Slice slice = own_slice(own.width, call.tiles);
  const float scale = call.options.scale.of(r);
  int weighted = 0;
#pragma unroll
  for (int i = 0; i < kMeasures; ++i) weighted |= (call.weights[r * kMeasures + i] != 0) << i;
  if (scale == 0 || !weighted) {
    if (writes) write_zeros(out, slice);
    return;
  }

  const SideSlope slope(call, r, scale);
  float total = 0;
  if (writes && call.totals) {
    if (threadIdx.x < gridDim.y) total = call.totals[r * gridDim.y + threadIdx.x];
    total = sum_across_block(Values<1>{{total}}).at[0];
  }
  if (slope.broken) total = NAN;
  for (int tile = slice.first; tile < slice.last; ++tile) {
    float x[kOwn], y[kOwn], part = 0;
    load_tile(own, tile, x);
    load_tile(other, tile, y);
    const auto use = [&](int i, float t, float p) {
      if (writes) x[i] = x[i] <= kMasked ? 0 : (t - p * total) * scale;
      else part += t;
    };
    if (weighted >> kJs) slope.each_term<kAllTerms>(x, y, use);
    else if (slope.kl != 0) slope.each_term<kKlTerms>(x, y, use);
    else slope.each_term<kReverseKlTerm>(x, y, use);
    if (writes) store_tile(out, tile, x);
    else total += part;
  }
  if (writes) return;
  total = sum_across_block(Values<1>{{total}}).at[0];
  if (threadIdx.x == 0) call.totals[r * gridDim.y + blockIdx.y] = total;
}

}  // namespace stepdiv
