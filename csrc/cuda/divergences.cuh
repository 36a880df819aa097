// Divergences between two rows, in one pass or two.
//
// With d = x − max x and e = exp(scale·d) on each side, four measures come from sums that merge:
//
//     entropy = ln Σe − scale·Σe·d / Σe           cosine = Σe·e′ / √(Σe² · Σe′²)
//     KL      = scale·Σe·(d − d′) / Σe − ln(Σe / Σe′)
//
// JS and Hellinger need the normalisers first, so they take a second pass, over √p and √q.
#pragma once

#include "block.cuh"

namespace stepdiv {

constexpr int kMerging = 1 << kKl | 1 << kReverseKl | 1 << kCosine | 1 << kEntropyDiff;

// The first pass's sums. All but the last have a place for p and then one for q. Every d is times
// kShrink. kUnmatched counts the entries that only the other side masks.
enum PairSum : int { kE = 0, kEd = 2, kEGap = 4, kEe = 6, kUnmatched = 8, kCross = 10, kPairSums };

struct PairPartial {
  Values<2> top{{kMasked, kMasked}};
  Values<kPairSums> sums{};
};

// The second pass's sums: Σ(√p − √q)², the same with each term times |log2 √(p/q)|, and JS.
enum RootSum : int { kSquares, kWeightedSquares, kJsSum, kRootSums };

struct PairSlice {
  PairPartial partial;
  Values<kRootSums> roots;
};

static_assert(sizeof(PairSlice) == 16 * sizeof(float), "_PAIR_WORDS in backend_cuda.py");

struct PairCall {
  Rows p, q;
  PairOptions options;
  int slices, tiles;
  PairSlice* by_slice;  // [rows, slices]
  float* out;
  SavedSide* saved;
};

// `own` as it is with higher maxima, plus `more`. Equal sides must stay equal to the bit, so the
// compiler is left no choice of what to fuse.
template <int measures>
DEVICE PairPartial raised(const PairPartial& own, Values<2> top, float rate, Values<kPairSums> more = {}) {
  const float* sums = own.sums.at;
  float share[2], shift[2];
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    shift[s] = __fmul_rn(own.top.at[s] - top.at[s], kShrink);
    share[s] = power_of_two(shift[s] * (rate / kShrink));
  }
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    const auto add = [&](PairSum sum, float factor, float extra) {
      more.at[sum + s] = fmaf(factor, sums[sum + s], extra);
    };
    const float mass = share[s] * sums[kE + s];
    add(kE, share[s], more.at[kE + s]);
    if (measures >> kEntropyDiff & 1) add(kEd, share[s], fmaf(mass, shift[s], more.at[kEd + s]));
    if (measures >> kCosine & 1) add(kEe, share[s] * share[s], more.at[kEe + s]);
    if (measures >> (kKl + s) & 1) {
      add(kEGap, share[s], fmaf(mass, shift[s] - shift[1 - s], more.at[kEGap + s]));
      more.at[kUnmatched + s] += sums[kUnmatched + s];
    }
  }
  if (measures >> kCosine & 1) more.at[kCross] += share[0] * share[1] * sums[kCross];
  return {top, more};
}

DEVICE Values<2> tops_across_block(Values<2> top) {
  return across_block(top, [](Values<2> a, Values<2> b) {
    return Values<2>{{fmaxf(a.at[0], b.at[0]), fmaxf(a.at[1], b.at[1])}};
  });
}

template <int measures>
DEVICE PairPartial merge(const PairPartial& own, float rate) {
  const PairPartial moved = raised<measures>(own, tops_across_block(own.top), rate);
  if (measures != 0) return {moved.top, sum_across_block(moved.sums)};
  const Values<2> e = sum_across_block(Values<2>{{moved.sums.at[kE], moved.sums.at[kE + 1]}});
  return {moved.top, {{e.at[0], e.at[1]}}};
}

template <int measures>
DEVICE PairPartial merge_slices(const PairCall& call, int64_t r, float rate) {
  PairPartial own;
  if (threadIdx.x < call.slices) own = call.by_slice[r * call.slices + threadIdx.x].partial;
  return merge<measures>(own, rate);
}

// A NaN or +inf makes its side's Σe NaN.
template <int measures>
__global__ __launch_bounds__(kThreads, 3) void slice_pairs(PairCall call) {
  const int64_t r = blockIdx.x;
  const float rate = static_cast<float>(call.options.scale.of(r)) * kLog2EFloat;
  if (rate == 0) return;
  const int run = shared_run(call.p.dtype, call.q.dtype);
  const Row p = row_of(call.p, r, run), q = row_of(call.q, r, run);
  const Slice slice = own_slice(p.width, call.tiles);

  PairPartial own;
  for (int tile = slice.first; tile < slice.last; ++tile) {
    float x[2][kOwn];
    load_tile(p, tile, x[0]);
    load_tile(q, tile, x[1]);
    Values<2> top = own.top;
    float low = INFINITY;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
#pragma unroll
      for (int s = 0; s < 2; ++s) top.at[s] = fmaxf(top.at[s], x[s][i]), low = fminf(low, x[s][i]);
    }
    if (low <= kMasked) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const bool masked[2] = {x[0][i] <= kMasked, x[1][i] <= kMasked};
#pragma unroll
        for (int s = 0; s < 2; ++s) {
          if (measures >> (kKl + s) & 1 && !masked[s] && masked[1 - s]) own.sums.at[kUnmatched + s] = 1;
          if (masked[s]) x[s][i] = -FLT_MAX;  // its e is 0 at any temperature, and so is e·d
        }
      }
    }

    Values<kPairSums> part{};
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      float d[2], e[2];
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        d[s] = fmaf(x[s][i], kShrink, -top.at[s] * kShrink);
        e[s] = power_of_two(d[s] * (rate / kShrink));
        part.at[kE + s] += e[s];
        if (measures >> kEntropyDiff & 1) part.at[kEd + s] = fmaf(e[s], d[s], part.at[kEd + s]);
        if (measures >> kCosine & 1) part.at[kEe + s] += e[s] * e[s];
      }
      if (measures >> kKl & 1) part.at[kEGap] += e[0] * (d[0] - d[1]);
      if (measures >> kReverseKl & 1) part.at[kEGap + 1] += e[1] * (d[0] - d[1]);
      if (measures >> kCosine & 1) part.at[kCross] += e[0] * e[1];
    }
    part.at[kEGap + 1] *= -1;
    own = raised<measures>(own, top, rate, part);
  }
  own = merge<measures>(own, rate);
  if (threadIdx.x == 0) call.by_slice[r * call.slices + blockIdx.y].partial = own;
}

// Turns a row's logits into log2 √p.
struct LogRoots {
  float top, slope, offset;
  bool direct;  // one multiply-add does it: the offset rounds by under 1e-6, and masked entries vanish

  DEVICE LogRoots(float top, float sum, float rate) : top(top), slope(rate / 2), offset(log2f(sum) / -2) {
    const float whole = fmaf(-top, slope, offset);
    direct = fabsf(whole) < 32 && slope * kMasked < -256;
    if (direct) offset = whole;
  }

  DEVICE void operator()(float (&x)[kOwn]) const {
    if (!direct) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) x[i] = x[i] > kMasked ? x[i] - top : -INFINITY;
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) x[i] = fmaf(x[i], slope, offset);
  }
};

// JS's term over (√p − √q)² where β is a half. `s` is the smaller root over the larger.
DEVICE float js_weight(float s) {
  float above = js_above(0), below = js_below(0);
#pragma unroll
  for (int term = 1; term < kJsTerms; ++term) above = above * s + js_above(term), below = below * s + js_below(term);
  return quotient(above, below);
}

// JS's term in bits, over the larger probability. The smaller is `s`² times that, and has `share`
// of the mixture.
DEVICE float mixture_term(float s, float log_s, float share) {
  const float ratio = s * s, mixture = fmaxf(fmaf(share, ratio - 1, 1), FLT_MIN);
  return 2 * share * ratio * log_s - mixture * log_two(mixture);
}

__global__ __launch_bounds__(kThreads, 3) void slice_roots(PairCall call) {
  const int64_t r = blockIdx.x;
  const float rate = static_cast<float>(call.options.scale.of(r)) * kLog2EFloat;
  if (rate == 0) return;
  const PairPartial whole = merge_slices<0>(call, r, rate);
  const LogRoots of_p(whole.top.at[0], whole.sums.at[kE], rate), of_q(whole.top.at[1], whole.sums.at[kE + 1], rate);
  const int run = shared_run(call.p.dtype, call.q.dtype);
  const Row p = row_of(call.p, r, run), q = row_of(call.q, r, run);
  const Slice slice = own_slice(p.width, call.tiles);
  const float p_share = call.options.beta, q_share = 1 - call.options.beta;

  Values<kRootSums> sums{};
  for (int tile = slice.first; tile < slice.last; ++tile) {
    float x[kOwn], y[kOwn], part[kRootSums] = {};
    load_tile(p, tile, x);
    load_tile(q, tile, y);
    of_p(x), of_q(y);
    const auto add = [&](auto add_js) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const float a = power_of_two(x[i]), b = power_of_two(y[i]), square = (a - b) * (a - b);
        const float distance = fminf(fabsf(x[i] - y[i]), FLT_MAX);  // finite, even if both are masked
        part[kSquares] += square, part[kWeightedSquares] += square * distance;
        add_js(a, b, square, -distance);
      }
    };
    if (!call.options.wants(kJs)) {
      add([](float, float, float, float) {});
    } else if (p_share == q_share) {
      add([&](float, float, float square, float log_s) { part[kJsSum] += square * js_weight(power_of_two(log_s)); });
    } else {
      add([&](float a, float b, float, float log_s) {
        const float larger = fmaxf(a, b);
        part[kJsSum] += larger * larger * mixture_term(power_of_two(log_s), log_s, a < b ? p_share : q_share);
      });
      part[kJsSum] *= kLn2;
    }
#pragma unroll
    for (int i = 0; i < kRootSums; ++i) sums.at[i] += part[i];
  }
  sums = sum_across_block(sums);
  if (threadIdx.x == 0) call.by_slice[r * call.slices + blockIdx.y].roots = sums;
}

// Each KL, and JS over β·(1 − β), has terms within (√p − √q)²·|ln(p/q)| of 2·(√p − √q)². Keeping the
// sum in that range saves a tiny divergence from the logarithms' rounding, which is near 1e-7.
DEVICE float near_hellinger(float value, float factor, const Values<kRootSums>& roots) {
  const float centre = 2 * roots.at[kSquares], reach = 2 * roots.at[kWeightedSquares];
  return fminf(fmaxf(value, factor * (centre - reach)), factor * (centre + reach));
}

__global__ __launch_bounds__(kThreads, 2) void finish_divergences(PairCall call) {
  const int64_t r = blockIdx.x, rows = gridDim.x;
  const float scale = call.options.scale.of(r);
  if (scale == 0) {
    if (threadIdx.x < kMeasures) call.out[threadIdx.x * rows + r] = 0;
    return;
  }
  const PairPartial whole = merge_slices<kMerging>(call, r, scale * kLog2EFloat);
  const bool two_passes = call.options.measures & ~kMerging;
  Values<kRootSums> roots{};
  if (two_passes && threadIdx.x < call.slices) roots = call.by_slice[r * call.slices + threadIdx.x].roots;
  roots = sum_across_block(roots);
  if (threadIdx.x != 0) return;

  const float* sums = whole.sums.at;
  const bool broken = !(sums[kE] > 0 && sums[kE + 1] > 0);
  const float log_ratio = logf(sums[kE] / sums[kE + 1]), unshrink = scale / kShrink;
  float measures[kMeasures];
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    float kl = sums[kEGap + s] / sums[kE + s] * unshrink + (s ? log_ratio : -log_ratio);
    if (two_passes) kl = near_hellinger(kl, 1, roots);
    measures[kKl + s] = sums[kUnmatched + s] > 0 ? INFINITY : fmaxf(kl, 0);
  }
  const float js = near_hellinger(roots.at[kJsSum], call.options.beta * (1 - call.options.beta), roots);
  measures[kJs] = fminf(fmaxf(js, 0), kJsCeiling);
  measures[kHellinger] = fminf(sqrtf(roots.at[kSquares] / 2), 1);
  measures[kCosine] = fminf(sums[kCross] / sqrtf(sums[kEe] * sums[kEe + 1]), 1);
  measures[kEntropyDiff] = (sums[kEd] / sums[kE] - sums[kEd + 1] / sums[kE + 1]) * unshrink - log_ratio;
#pragma unroll
  for (int i = 0; i < kMeasures; ++i) call.out[i * rows + r] = broken ? NAN : measures[i];

  if (!call.saved) return;
#pragma unroll
  for (int s = 0; s < 2; ++s) {
    const float e = sums[kE + s], squares = sums[kEe + s] / (e * e);
    const SavedSide side = {whole.top.at[s], e, squares, measures[kKl + s], measures[kHellinger], measures[kCosine], 0};
    call.saved[2 * r + s] = broken ? SavedSide{NAN, NAN, NAN, NAN, NAN, NAN, NAN} : side;
  }
}

}  // namespace stepdiv
