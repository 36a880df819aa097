// The backward passes. stepdiv/core/ops/gradients.py has the formulas.
#include <array>
#include <cmath>
#include <cstring>
#include <optional>

#include "ops.h"

namespace stepdiv {
namespace {

struct Terms;
struct Totals;

constexpr int kDense = kSelfCertainty + 1;  // the statistics whose weights come before the tokens'

// Where a block of the gradient is computed: in place if it can be, and otherwise in a buffer.
class Destination {
 public:
  Destination(const Row& out, int64_t b) : kernels_(*out.runtime.kernels), span_(out.block(b)) {}
  float* floats() { return in_place() ? reinterpret_cast<float*>(data()) : buffer_; }
  void finish() {
    if (!in_place()) kernels_.narrow(buffer_, span_.length, span_.dtype, data());
  }

 private:
  bool in_place() const { return span_.dtype == kFloat32 && span_.length == kBlock; }
  char* data() const { return const_cast<char*>(span_.data); }

  const BlockKernels& kernels_;
  const Span span_;
  alignas(64) float buffer_[kBlock];
};

template <typename Fill>
void write_row(const Row& out, Fill fill) {
  out.each_block([&](int64_t b) {
    Destination to(out, b);
    fill(b, to.floats());
    to.finish();
  });
}

void write_zeros(const Row& out) {
  std::memset(const_cast<char*>(out.data), 0, out.width * (out.dtype == kFloat32 ? 4 : 2));
}

// NaN wherever the row is not masked.
void write_broken(const Row& row, const Row& out) {
  const StatsSlope slope = {0, 1, 0, 0, 0, 0, NAN};
  write_row(out, [&](int64_t b, float* to) { row.runtime.kernels->stats_gradient(row.block(b), slope, to); });
}

bool all_zero(const float* weights, int64_t count) {
  return std::all_of(weights, weights + count, [](float weight) { return weight == 0; });
}

void row_backward(const Row& row, const SavedRow& saved, const float* weights, const int64_t* tokens,
                  int64_t count, double scale, const Row& out) {
  if (scale == 0) return write_zeros(out);
  float* spikes = scratch<float, Terms>(count);
  double of_p = double(weights[kLogsumexp]) + weights[kSelfCertainty];
  bool broken = std::isnan(saved.sum);
  for (int64_t j = 0; j < count; ++j) {
    const bool inside = tokens[j] >= 0 && tokens[j] < row.width;
    const bool constant = inside ? row.entry(tokens[j]) <= kMasked : tokens[j] == kPadding;
    spikes[j] = constant ? 0 : weights[kDense + j];
    of_p -= spikes[j];
    broken |= !inside && spikes[j] != 0;
  }
  if (all_zero(weights, kDense) && all_zero(spikes, count)) return write_zeros(out);
  if (broken) return write_broken(row, out);

  const double factor = scale / saved.sum, spread = weights[kVarentropy];
  const StatsSlope slope = {
      saved.max,
      float(scale * kLog2E),
      float(saved.mean / scale),
      float(factor * (of_p - spread * saved.variance)),
      float(factor * scale * (2 * spread - weights[kEntropy])),
      float(factor * scale * scale * spread),
      float(-scale * weights[kSelfCertainty] / saved.count),
  };
  write_row(out, [&](int64_t b, float* to) {
    row.runtime.kernels->stats_gradient(row.block(b), slope, to);
    for (int64_t j = 0; j < count; ++j) {
      if (spikes[j] != 0 && tokens[j] / kBlock == b) to[tokens[j] % kBlock] += float(scale * spikes[j]);
    }
  });
}

// The derivative by the logits is `scale` times that by z. Weights on d take it once more.
SideSlope side_slope(const SavedSide* saved, const float* weights, double scale, double beta, int side) {
  const SavedSide &own = saved[side], &other = saved[1 - side];
  const double log_ratio = std::log(double(own.sum) / other.sum), share = side ? 1 - beta : beta;
  const double js = scale * share * weights[kJs], cosine = scale * weights[kCosine];
  const double hellinger = own.hellinger == 0 ? 0 : scale * weights[kHellinger] / 4;
  const float kl = weights[side ? kReverseKl : kKl];
  return {
      own.max,
      float(scale),
      float(1 / std::sqrt(double(own.sum))),
      float(other.max - (kl == 0 ? 0 : (log_ratio + own.kl) / scale)),
      float(share),
      float(side ? beta : 1 - beta),
      float(scale * scale * kl),
      float(scale * weights[side ? kKl : kReverseKl]),
      float(js),
      float(hellinger == 0 ? 0 : hellinger / own.hellinger),
      float(cosine == 0 ? 0 : cosine / std::sqrt(double(own.squares) * other.squares)),
      float(cosine == 0 ? 0 : cosine * own.cosine / own.squares),
      float(scale * scale * (side ? -weights[kEntropyDiff] : weights[kEntropyDiff])),
      float(js * own.kl_to_mean + hellinger * own.hellinger),
  };
}

// One row of each side, and of its gradient if that is wanted.
struct Pair {
  Row logits[2];
  std::optional<Row> out[2];
  SideSlope slopes[2];
  bool only_kls;

  // Has place(b, run) call run(where) for each block, and returns the sum of each side's terms.
  template <typename Place>
  std::array<double, 2> sum_terms(Place place) const {
    const BlockKernels& kernels = *logits->runtime.kernels;
    float* by_block = scratch<float, Totals>(2 * logits->blocks());
    logits->each_block([&](int64_t b) {
      const Span x[2] = {logits[0].block(b), logits[1].block(b)};
      float* totals = by_block + 2 * b;
      place(b, [&](const SideTerms* where) {
        if (!only_kls || where[0].p || where[1].p) return kernels.pair_terms(x[0], x[1], slopes, where, totals);
        for (int own = 0; own < 2; ++own) {
          float* to = where[own].terms;
          totals[own] = to ? kernels.kl_gradient(x[own], x[1 - own], slopes[own], slopes[1 - own], to) : 0;
        }
      });
    });
    std::array<double, 2> totals{};
    for (int64_t i = 0; i < 2 * logits->blocks(); ++i) totals[i % 2] += by_block[i];
    return totals;
  }
};

// Less their expected total the terms sum to 0, and are the gradient, unless the rounding of the
// saved numbers shows. Returns whether it does not.
bool in_one_pass(const Pair& pair, const float* weights) {
  const auto totals = pair.sum_terms([&](int64_t b, auto run) {
    std::optional<Destination> to[2];
    SideTerms where[2] = {};
    for (int side = 0; side < 2; ++side) {
      if (pair.out[side]) where[side].terms = to[side].emplace(*pair.out[side], b).floats();
    }
    run(where);
    for (auto& each : to) {
      if (each) each->finish();
    }
  });
  double allowed = 0;
  for (int i = 0; i < kMeasures; ++i) {
    if (std::isfinite(weights[i])) allowed = std::max(allowed, 4e-6 * std::abs(weights[i] * pair.slopes->scale));
  }
  return std::abs(totals[0]) <= allowed && std::abs(totals[1]) <= allowed;
}

// The first pass keeps each entry's term and probability, which the second finds in the cache.
void in_two_passes(const Pair& pair) {
  const int64_t count = pair.logits->blocks();
  float* memory = scratch<float, Terms>(4 * count * kBlock);
  const auto kept = [&](int side, int64_t b) {
    float* start = memory + 2 * (side * count + b) * kBlock;
    return pair.out[side] ? SideTerms{start, start + kBlock} : SideTerms{};
  };
  const auto totals = pair.sum_terms([&](int64_t b, auto run) {
    const SideTerms where[2] = {kept(0, b), kept(1, b)};
    run(where);
  });
  for (int side = 0; side < 2; ++side) {
    if (!pair.out[side]) continue;
    const Row& out = *pair.out[side];
    write_row(out, [&](int64_t b, float* to) {
      out.runtime.kernels->pair_gradient(kept(side, b), out.block(b).length, totals[side], to);
    });
  }
}

void pair_backward(Pair pair, const float* weights, const SavedSide* saved) {
  const bool unused = pair.slopes->scale == 0 || all_zero(weights, kMeasures);
  for (int side = 0; side < 2; ++side) {
    const bool broken = std::isnan(saved->sum) || (std::isinf(saved[side].kl) && pair.slopes[side].kl != 0);
    if (!pair.out[side] || !(unused || broken)) continue;
    if (unused) write_zeros(*pair.out[side]);
    else write_broken(pair.logits[side], *pair.out[side]);
    pair.out[side].reset();
  }
  if (!pair.out[0] && !pair.out[1]) return;
  if (weights[kEntropyDiff] != 0 || !in_one_pass(pair, weights)) in_two_passes(pair);
}

}  // namespace

void stats_backward(const Runtime& runtime, const Rows& logits, const SavedRow* saved, const float* weights,
                    const int64_t* tokens, int64_t count, Scale scale, const Rows& out) {
  each_row(runtime, logits.count, logits.width, [&](int64_t r, const Runtime& on) {
    row_backward(Row(on, logits, r), saved[r], weights + r * (kDense + count), tokens + r * count, count, scale.of(r),
                 Row(on, out, r));
  });
}

void divergences_backward(const Runtime& runtime, const Rows (&logits)[2], const SavedSide* saved,
                          const float* weights, const Rows (&out)[2], const PairOptions& options) {
  each_row(runtime, logits[0].count, logits[0].width, [&](int64_t r, const Runtime& on) {
    const SavedSide* own_saved = saved + 2 * r;
    const float* own_weights = weights + r * kMeasures;
    const auto wanted = [&](const Rows& rows) { return rows.data ? std::optional(Row(on, rows, r)) : std::nullopt; };
    const auto slope = [&](int side) { return side_slope(own_saved, own_weights, options.scale.of(r), options.beta, side); };
    const Pair pair = {{Row(on, logits[0], r), Row(on, logits[1], r)},
                       {wanted(out[0]), wanted(out[1])},
                       {slope(0), slope(1)},
                       all_zero(own_weights + kJs, kMeasures - kJs)};
    pair_backward(pair, own_weights, own_saved);
  });
}

}  // namespace stepdiv
