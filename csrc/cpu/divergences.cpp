// Divergences between two rows. The first pass reads the logits, sums what KL and the entropies
// need, and keeps √exp of each entry. The second normalises those roots for JS, Hellinger and cosine.
#include <cmath>

#include "ops.h"

namespace stepdiv {
namespace {

struct Roots;

struct Side {
  double max = kMasked, e = 0, ed = 0;
  bool any = false, uncovered = false;

  double entropy() const { return std::log(e) - ed / e; }
};

void compare_rows(const Row& p, const Row& q, double* out, SavedSide* saved) {
  const BlockKernels& kernels = *p.runtime.kernels;
  const int64_t count = p.blocks();
  float* roots_p = scratch<float, Roots>(2 * count * kBlock);
  float* roots_q = roots_p + count * kBlock;
  SideStats* blocks = scratch<SideStats>(2 * count);
  p.each_block([&](int64_t b) {
    kernels.pair_stats(p.block(b), q.block(b), roots_p + b * kBlock, roots_q + b * kBlock, blocks + 2 * b);
  });

  Side sides[2];
  for (int64_t i = 0; i < 2 * count; ++i) sides[i % 2].max = std::max<double>(sides[i % 2].max, blocks[i].max);
  double gaps[2] = {0, 0};
  double* factors = scratch<double, Roots>(2 * count);
  for (int64_t i = 0; i < 2 * count; ++i) {
    const SideStats& block = blocks[i];
    Side& side = sides[i % 2];
    const double shift = block.max - side.max, other_shift = blocks[i ^ 1].max - sides[1 - i % 2].max;
    factors[i] = std::exp(shift / 2);
    const double share = factors[i] * factors[i];
    side.e += share * block.e;
    side.ed += share * (block.ed + shift * block.e);
    gaps[i % 2] += share * (block.gap + (shift - other_shift) * block.e);
    side.any |= block.any, side.uncovered |= block.uncovered;
  }
  if (!sides[0].any || !sides[1].any || std::isnan(sides[0].ed + sides[1].ed)) {
    std::fill(out, out + kMeasures, NAN);
    if (saved) saved[0] = saved[1] = {NAN, NAN, NAN, NAN, NAN, NAN, NAN};
    return;
  }

  PairSums* sums = scratch<PairSums>(count);
  const double norm_p = std::sqrt(sides[0].e), norm_q = std::sqrt(sides[1].e);
  p.each_block([&](int64_t b) {
    sums[b] = kernels.pair_sums(roots_p + b * kBlock, roots_q + b * kBlock, p.block(b).length,
                                factors[2 * b] / norm_p, factors[2 * b + 1] / norm_q, saved != nullptr);
  });
  double js = 0, squares = 0, pq = 0, pp = 0, qq = 0, skew = 0;
  for (int64_t b = 0; b < count; ++b) {
    js += sums[b].js, squares += sums[b].squares, skew += sums[b].skew;
    pq += sums[b].pq, pp += sums[b].pp, qq += sums[b].qq;
  }

  for (int i = 0; i < 2; ++i) {
    const double kl = gaps[i] / sides[i].e - std::log(sides[i].e / sides[1 - i].e);
    out[i ? kReverseKl : kKl] = sides[i].uncovered ? INFINITY : std::max(kl, 0.0);
  }
  out[kJs] = std::min<double>(js, kJsCeiling);
  out[kHellinger] = std::min(std::sqrt(squares / 2), 1.0);
  out[kCosine] = std::min(pq / std::sqrt(pp * qq), 1.0);
  out[kEntropyDiff] = sides[1].entropy() - sides[0].entropy();
  for (int i = 0; saved && i < 2; ++i) {
    saved[i] = {float(sides[i].max), float(sides[i].e), float(i ? qq : pp), float(out[i ? kReverseKl : kKl]),
                float(out[kHellinger]), float(out[kCosine]), float(i ? js - skew : js + skew)};
  }
}

}  // namespace

void divergences(const Runtime& runtime, const Rows& p, const Rows& q, float* out, SavedSide* saved) {
  each_row(runtime, p.count, p.width, [&](int64_t r, const Runtime& on) {
    double measures[kMeasures];
    compare_rows(Row(on, p, r), Row(on, q, r), measures, saved ? saved + 2 * r : nullptr);
    for (int i = 0; i < kMeasures; ++i) out[i * p.count + r] = measures[i];
  });
}

}  // namespace stepdiv
