// Row statistics. With d = z - max z, S = Σ exp d and E the mean under p:
//   entropy = ln S - E[d]     varentropy = E[d²] - E[d]²     self-certainty = ln S - mean d - ln n
#include <cmath>
#include <functional>

#include "ops.h"

namespace stepdiv {
namespace {

struct Largest;
struct Shares;

// The k largest unmasked entries, in no order; k is at most their number.
// The k-th largest group maximum is a floor under them, so fewer than k groups are read again.
const float* top_entries(const Row& row, const BlockStats* blocks, int64_t k) {
  const int64_t groups = (row.width + kGroup - 1) / kGroup;
  const auto group_max = [&](int64_t g) { return blocks[g / kGroupsInBlock].group_max[g % kGroupsInBlock]; };
  float* values = scratch<float, Largest>(std::min(k, groups) * kGroup + groups);
  float floor = kMasked;
  if (k <= groups) {
    for (int64_t g = 0; g < groups; ++g) values[g] = group_max(g);
    std::nth_element(values, values + k - 1, values + groups, std::greater<>());
    floor = values[k - 1];
  }
  int64_t found = 0;
  for (int64_t g = 0; g < groups; ++g) {
    if (group_max(g) > floor)
      found += row.runtime.kernels->above(row.span(g * kGroup, kGroup), floor, values + found);
  }
  if (found > k) std::nth_element(values, values + k - 1, values + found, std::greater<>());
  else std::fill(values + found, values + k, floor);
  return values;
}

}  // namespace

Normaliser merge_blocks(const Row& row, const BlockStats* blocks, double scale, int64_t k, float* stats,
                        SavedRow* saved) {
  const BlockKernels& kernels = *row.runtime.kernels;
  const int64_t count = row.blocks();
  const float rate = scale * kLog2E;
  double* shares = scratch<double, Shares>(count);

  double max = kMasked;
  for (int64_t b = 0; b < count; ++b) max = std::max<double>(max, blocks[b].max);
  const double unit = std::ldexp(1.0, kSumShift);
  double n = 0, e = 0, ed = 0, edd = 0, d = 0, raw_edd = 0;
  for (int64_t b = 0; b < count; ++b) {
    const BlockStats& block = blocks[b];
    const double shift = block.max - max, share = shares[b] = std::exp(shift * scale) / unit;
    n += block.count;
    d += block.d * unit + block.count * shift;
    e += share * block.e;
    ed += share * (block.ed + shift * block.e);
    edd += share * (block.edd + shift * (2.0 * block.ed + shift * block.e));
    raw_edd += share * block.edd;
  }
  if (n == 0 || std::isnan(d + scale)) {
    std::fill(stats, stats + kStats, NAN);
    if (saved) *saved = {NAN, NAN, NAN, NAN, NAN};
    return {NAN, NAN};
  }

  const double mean = ed / e, log_sum = std::log(e), squared_scale = scale * scale;
  double variance = edd / e - mean * mean;
  // Where most of the mass lies well below a lone maximum, that difference cancels: sum it centred.
  if (raw_edd / e * squared_scale > 6 + 7 * variance * squared_scale) {
    variance = 0;
    for (int64_t b = 0; b < count; ++b) {
      if (shares[b] == 0 || blocks[b].count == 0) continue;
      variance += shares[b] / e * kernels.spread(row.block(b), rate, mean - (blocks[b].max - max));
    }
  }

  const int64_t kept = std::min<int64_t>(std::max<int64_t>(k, 2), n);
  const float* top = top_entries(row, blocks, kept);
  double top_sum = 0, second = -INFINITY;
  const float* first = std::max_element(top, top + kept);
  for (const float* value = top; value < top + kept; ++value) {
    top_sum += *value - max;
    if (value != first) second = std::max<double>(second, *value);
  }

  stats[kLogsumexp] = max * scale + log_sum;
  stats[kEntropy] = log_sum - mean * scale;
  stats[kVarentropy] = std::max(variance * squared_scale, 0.0);
  stats[kSelfCertainty] = std::max(log_sum - d / n * scale - std::log(n), 0.0);
  stats[kMaxLogprob] = 0 - log_sum;
  stats[kMargin] = (1 - std::exp((second - max) * scale)) / e;
  stats[kTopKConfidence] = log_sum - (k > 1 ? top_sum / kept * scale : 0);
  if (saved) *saved = {float(max), float(n), float(e), float(mean * scale), stats[kVarentropy]};
  return {max, e};
}

float logprob(const Row& row, Normaliser by, double scale, int64_t token) {
  if (std::isnan(by.sum)) return NAN;
  if (token < 0 || token >= row.width) return token == kPadding ? 0 : NAN;
  const float x = row.entry(token);
  return x <= kMasked ? -INFINITY : (x - by.max) * scale - std::log(by.sum);
}

void token_stats(const Runtime& runtime, const Rows& logits, const int64_t* tokens, Scale scale,
                 int64_t k, float* out, SavedRow* saved) {
  each_row(runtime, logits.count, logits.width, [&](int64_t r, const Runtime& on) {
    float stats[kStats] = {};
    if (scale.of(r) != 0) {
      const Row row(on, logits, r);
      const Normaliser by = reduce_row(row, scale.of(r), k, stats, saved ? saved + r : nullptr, [](int64_t) {});
      stats[kLogprob] = logprob(row, by, scale.of(r), tokens ? tokens[r] : kPadding);
    }
    for (int i = 0; i < kStats; ++i) out[i * logits.count + r] = stats[i];
  });
}

}  // namespace stepdiv
