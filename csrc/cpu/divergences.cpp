// Divergences between two rows. The first pass reads the logits, sums what needs no normaliser,
// and keeps √exp of each entry. The second normalises those roots for JS, Hellinger and cosine,
// if one of them is asked for.
#include <array>
#include <cmath>

#include "ops.h"

namespace stepdiv {
namespace {

struct KeptRoots;

// With d = z - max z and e = exp(d). The sums are those of SideStats.
struct Side {
  double max = kMasked, e = 0, ed = 0, ee = 0, gap = 0;
  bool any = false, uncovered = false;

  double squares() const { return ee / (e * e); }
  double entropy() const { return std::log(e) - ed / e; }
  double kl_to(const Side& other) const {
    return uncovered ? INFINITY : std::max(gap / e - std::log(e / other.e), 0.0);
  }
};

// Also leaves in `factors` what turns each block's roots into those of its row.
std::array<Side, 2> merge_blocks(const SideStats* blocks, int64_t count, double scale, double* factors) {
  std::array<Side, 2> sides;
  for (int64_t i = 0; i < 2 * count; ++i) sides[i % 2].max = std::max<double>(sides[i % 2].max, blocks[i].max);
  for (int64_t i = 0; i < 2 * count; ++i) {
    const SideStats& block = blocks[i];
    Side& side = sides[i % 2];
    const double shift = block.max - side.max, other_shift = blocks[i ^ 1].max - sides[1 - i % 2].max;
    factors[i] = std::exp(shift * scale / 2);
    const double share = factors[i] * factors[i];
    side.e += share * block.e;
    side.ee += share * share * block.ee;
    side.ed += share * scale * (block.ed + shift * block.e);
    side.gap += share * scale * (block.gap + (shift - other_shift) * block.e);
    side.any |= block.any, side.uncovered |= block.uncovered;
  }
  return sides;
}

struct Distances {
  double js = 0, squares = 0, pq = 0, skew = 0, kl_to_mixture[2] = {};
};

// The second pass. At a beta of ½, JS has a quicker formula, and only the backward pass needs its two KLs.
template <typename RootsOf>
Distances sum_distances(const Row& row, RootsOf roots_of, const PairOptions& options, bool for_backward) {
  const BlockKernels& kernels = *row.runtime.kernels;
  const bool js = options.wants(kJs), even = options.beta == 0.5, cosine = options.wants(kCosine);
  const double beta = options.beta, rest = 1 - beta;
  const JsSums quick_js = !js || !even ? kNoJs : for_backward ? kJsAndSkew : kJsAlone;
  PairSums* blocks = scratch<PairSums>(row.blocks());
  row.each_block([&](int64_t b) {
    const Roots roots = roots_of(b), exchanged = {roots.q, roots.p, roots.length, roots.factor_q, roots.factor_p};
    PairSums& sums = blocks[b] = {};
    if (quick_js || cosine || options.wants(kHellinger)) kernels.pair_distances(roots, quick_js, cosine, &sums);
    if (js && !even) sums.kl_to_mixture[0] = kernels.kl_to_mixture(roots, beta, rest);
    if (js && !even) sums.kl_to_mixture[1] = kernels.kl_to_mixture(exchanged, rest, beta);
  });
  Distances all;
  for (const PairSums* sums = blocks; sums < blocks + row.blocks(); ++sums) {
    all.js += sums->js, all.squares += sums->squares, all.skew += sums->skew, all.pq += sums->pq;
    for (int i = 0; i < 2; ++i) all.kl_to_mixture[i] += sums->kl_to_mixture[i];
  }
  if (even) all.kl_to_mixture[0] = all.js + all.skew, all.kl_to_mixture[1] = all.js - all.skew;
  else all.js = beta * all.kl_to_mixture[0] + rest * all.kl_to_mixture[1];
  return all;
}

void compare_rows(const Row& p, const Row& q, double scale, const PairOptions& options, double* out,
                  SavedSide* saved) {
  const int64_t count = p.blocks();
  const bool two_passes = options.wants(kJs) || options.wants(kHellinger) || options.wants(kCosine);
  const bool reverse_alone = options.measures == 1 << kReverseKl;
  const bool all = !reverse_alone && (options.wants(kReverseKl) || options.wants(kEntropyDiff) || options.wants(kCosine));
  float* kept = two_passes ? scratch<float, KeptRoots>(2 * count * kBlock) : nullptr;
  const auto roots = [&](int side, int64_t b) { return kept ? kept + (side * count + b) * kBlock : nullptr; };
  SideStats* blocks = scratch<SideStats>(2 * count);
  p.each_block([&](int64_t b) {
    const Span x = (reverse_alone ? q : p).block(b), y = (reverse_alone ? p : q).block(b);
    p.runtime.kernels->pair_stats(x, y, scale, all, roots(0, b), roots(1, b), blocks + 2 * b);
    if (reverse_alone) std::swap(blocks[2 * b], blocks[2 * b + 1]);
  });
  double* factors = scratch<double, KeptRoots>(2 * count);
  const std::array<Side, 2> sides = merge_blocks(blocks, count, scale, factors);
  if (!sides[0].any || !sides[1].any || std::isnan(sides[0].gap) || std::isnan(sides[1].gap)) {
    std::fill(out, out + kMeasures, NAN);
    if (saved) saved[0] = saved[1] = {NAN, NAN, NAN, NAN, NAN, NAN, NAN};
    return;
  }

  const double norms[2] = {std::sqrt(sides[0].e), std::sqrt(sides[1].e)};
  const auto roots_of = [&](int64_t b) {
    return Roots{roots(0, b), roots(1, b), p.block(b).length, float(factors[2 * b] / norms[0]),
                 float(factors[2 * b + 1] / norms[1])};
  };
  const Distances sums = two_passes ? sum_distances(p, roots_of, options, saved) : Distances{};
  out[kKl] = sides[0].kl_to(sides[1]);
  out[kReverseKl] = sides[1].kl_to(sides[0]);
  out[kJs] = std::clamp<double>(sums.js, 0, kJsCeiling);
  out[kHellinger] = std::min(std::sqrt(sums.squares / 2), 1.0);
  const double lengths = std::sqrt(sides[0].squares() * sides[1].squares());
  out[kCosine] = !options.wants(kCosine) ? 0 : sums.squares == 0 ? 1 : std::min(sums.pq / lengths, 1.0);
  out[kEntropyDiff] = sides[1].entropy() - sides[0].entropy();
  for (int i = 0; saved && i < 2; ++i) {
    saved[i] = {float(sides[i].max), float(sides[i].e), float(sides[i].squares()), float(out[i ? kReverseKl : kKl]),
                float(out[kHellinger]), float(out[kCosine]), float(sums.kl_to_mixture[i])};
  }
}

}  // namespace

void divergences(const Runtime& runtime, const Rows& p, const Rows& q, float* out, SavedSide* saved,
                 const PairOptions& options) {
  each_row(runtime, p.count, p.width, [&](int64_t r, const Runtime& on) {
    double measures[kMeasures] = {};
    if (const double scale = options.scale.of(r); scale != 0)
      compare_rows(Row(on, p, r), Row(on, q, r), scale, options, measures, saved ? saved + 2 * r : nullptr);
    for (int i = 0; i < kMeasures; ++i) out[i * p.count + r] = measures[i];
  });
}

}  // namespace stepdiv
