// The vector kernels, which each reduce one block of a row. Every instruction set fills the same
// table. A block fits in L1, so its maximum and then its exponentials cost one trip to memory.
// Block boundaries are fixed, which makes the results independent of the number of threads.
#pragma once

#include <cstdint>

#include "../layout.h"

namespace stepdiv {

constexpr int64_t kBlock = 4096;
constexpr int64_t kGroup = 1024;  // a block reports a maximum for each group, to find the top k
constexpr int64_t kGroupsInBlock = kBlock / kGroup;

// Up to kBlock entries of one row.
struct Span {
  const char* data;
  int dtype;
  int64_t stride, length;
};

// Sums over the unmasked entries, with d = x - max and e = 2^(rate·d + kSumShift).
struct BlockStats {
  float max, count;
  float e, ed, edd;
  float d;  // times 2^-kSumShift, so that it cannot overflow
  float group_max[kGroupsInBlock];
};

// One side of a pair of blocks. With e = exp(scale·d), `gap` sums e · (d - the other side's d).
struct SideStats {
  float max, e, ed, ee, gap;
  bool any, uncovered;  // has an unmasked entry; has one that the other side masks
};

// A block of each side's √e, padded to whole runs, and the factors that turn them into √p and √q.
struct Roots {
  const float *p, *q;
  int64_t length;
  float factor_p, factor_q;
};

struct PairSums {
  float js, squares, pq;
  float skew;  // KL(p ‖ m) - js
  float kl_to_mixture[2];
};

enum JsSums { kNoJs, kJsAlone, kJsAndSkew };

// With u = x - max - mean, an unmasked entry's gradient is 2^(rate·(x - max)) · (a + b·u + c·u²) + level.
struct StatsSlope {
  float max, rate, mean, a, b, c, level;
};

// One side of a pair, whose √p is norm · exp(scale·(x - max) / 2). gradients.cpp derives the rest.
struct SideSlope {
  float max, scale, norm, pivot, beta, rest;
  float kl, reverse_kl, js, hellinger, cross, square, entropy;
  float total;  // what the terms should sum to, leaving out the entropy's; p times this is taken off
};

// Where the first pass leaves a side's block, padded to whole runs. Either may be null.
struct SideTerms {
  float *terms, *p;
};

struct BlockKernels {
  const char* name;
  void (*stats)(Span x, float rate, BlockStats* out);
  // Σ e · (d - centre)²
  float (*spread)(Span x, float rate, float centre);
  // Appends the entries above `floor`, and returns how many.
  int64_t (*above)(Span x, float floor, float* out);
  // sums = root² · 2^(rate·(x - max) + kSumShift), plus the old sums unless `overwrite`. root² itself
  // might underflow.
  void (*accumulate)(Span x, float max, float rate, float root, bool overwrite, float* sums);
  // This and the next take contiguous float32.
  float (*sum)(Span x);
  // out = ln(x / total), and at least ln 2^-126.
  void (*log_share)(Span x, float total, float* out);
  void (*widen)(Span x, float* out);
  // Sums `ed`, `ee` and q's `gap`, only if `all`. Also writes √e of each side if the roots are set.
  void (*pair_stats)(Span p, Span q, float scale, bool all, float* roots_p, float* roots_q, SideStats* out);
  // `squares`, and if they are asked for `js` at a beta of ½, and the cosine's `pq`.
  void (*pair_distances)(const Roots& roots, JsSums js, bool cosine, PairSums* out);
  // KL(p ‖ beta·p + rest·q)
  float (*kl_to_mixture)(const Roots& roots, float beta, float rest);
  // `out` is padded to whole runs, here and below.
  void (*stats_gradient)(Span x, const StatsSlope& slope, float* out);
  // Writes p's terms where only the two KLs have weight, and returns their sum.
  float (*kl_gradient)(Span p, Span q, const SideSlope& own, const SideSlope& other, float* out);
  // Writes each side's terms and probabilities, and the sum of its terms to `totals`.
  void (*pair_terms)(Span p, Span q, const SideSlope* slopes, const SideTerms* out, float* totals);
  // out = terms - total · p
  void (*pair_gradient)(SideTerms side, int64_t length, float total, float* out);
  // Rounds to the nearest value of `dtype`, and writes exactly `length` entries.
  void (*narrow)(const float* values, int64_t length, int dtype, char* out);
};

extern const BlockKernels kBaseline;
#ifdef __x86_64__
extern const BlockKernels kAvx2, kAvx512;
#endif

}  // namespace stepdiv
