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

// One side of a pair of blocks. With e = exp(d), `gap` sums e · (d - the other side's d).
struct SideStats {
  float max, e, ed, gap;
  bool any, uncovered;  // has an unmasked entry; has one that the other side masks
};

struct PairSums {
  float js, squares, pq, pp, qq;
  float skew;  // KL(p ‖ m) - js, if it was asked for
};

// With u = x - max - mean, an unmasked entry's gradient is 2^(rate·(x - max)) · (a + b·u + c·u²) + level.
struct StatsSlope {
  float max, rate, mean, a, b, c, level;
};

// One side of a pair, whose √p is norm · exp((x - max) / 2). gradients.cpp derives the weights.
struct SideSlope {
  float max, norm, log_ratio, pivot;
  float kl, reverse_kl, js, hellinger, cross, square, entropy;
  float total;  // what the terms should sum to, leaving out the entropy's; p times this is taken off
  bool only_kls;
};

// Where the first pass leaves a side's block, padded to whole runs. Either may be null.
struct SideTerms {
  float *terms, *p;
};

struct BlockKernels {
  const char* name;
  // Also writes e, padded to kBlock, if `exps` is set, and prefetches `sums` if that is.
  void (*stats)(Span x, float rate, float* exps, const float* sums, BlockStats* out);
  // Σ e · (d - centre)²
  float (*spread)(Span x, float rate, float centre);
  // Appends the entries above `floor`, and returns how many.
  int64_t (*above)(Span x, float floor, float* out);
  // sums = root² · exps, plus the old sums unless `overwrite`. root² itself might underflow.
  void (*accumulate)(const float* exps, int64_t length, float root, bool overwrite, float* sums);
  void (*widen)(Span x, float* out);
  // Also writes √e of each side, padded to kBlock.
  void (*pair_stats)(Span p, Span q, float* roots_p, float* roots_q, SideStats* out);
  // The factors turn the roots into √p and √q.
  PairSums (*pair_sums)(const float* roots_p, const float* roots_q, int64_t length, float factor_p,
                        float factor_q, bool with_skew);
  // `out` is padded to whole runs, here and in pair_gradient.
  void (*stats_gradient)(Span x, const StatsSlope& slope, float* out);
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
