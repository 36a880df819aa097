// The CPU ops. Each reduces a row's blocks with the vector kernels, and merges them in double.
#pragma once

#include "runtime.h"

namespace stepdiv {

// What turns a row's entries into probabilities: p = exp(scale·(x - max)) / sum. NaN if it is broken.
struct Normaliser {
  double max, sum;
};

// Fills all of `stats` but the logprob, and `saved` if it is set.
Normaliser merge_blocks(const Row& row, const BlockStats* blocks, double scale, int64_t k, float* stats,
                        SavedRow* saved);

// The same from the row itself. `with_block(b)` runs just after block b is read, while it is in the cache.
template <typename WithBlock>
Normaliser reduce_row(const Row& row, double scale, int64_t k, float* stats, SavedRow* saved, WithBlock with_block) {
  BlockStats* blocks = scratch<BlockStats>(row.blocks());
  row.each_block([&](int64_t b) {
    row.runtime.kernels->stats(row.block(b), scale * kLog2E, blocks + b);
    with_block(b);
  });
  return merge_blocks(row, blocks, scale, k, stats, saved);
}

// A token outside the width gives NaN.
float logprob(const Row& row, Normaliser by, double scale, int64_t token);

// `out` is [kStats, rows], and `saved` [rows] or null.
void token_stats(const Runtime& runtime, const Rows& logits, const int64_t* tokens, Scale scale,
                 int64_t k, float* out, SavedRow* saved);

// `out` is [kMeasures, rows], and `saved` [rows, 2] or null.
void divergences(const Runtime& runtime, const Rows& p, const Rows& q, float* out, SavedSide* saved,
                 const PairOptions& options);

// `tokens` is [rows, count]. `weights` is [rows, 4 + count]: those of the first four statistics, and
// then of each token's logprob. A row of `out` is contiguous.
void stats_backward(const Runtime& runtime, const Rows& logits, const SavedRow* saved, const float* weights,
                    const int64_t* tokens, int64_t count, Scale scale, const Rows& out);

// `weights` is [rows, kMeasures]. An output with null data is left out.
void divergences_backward(const Runtime& runtime, const Rows (&logits)[2], const SavedSide* saved,
                          const float* weights, const Rows (&out)[2], const PairOptions& options);

void advance(const Runtime& runtime, const TrackerState& state, const Batch& batch);

// Both are float32, with contiguous rows.
void log_normalise(const Runtime& runtime, const Rows& sums, const Rows& out);

}  // namespace stepdiv
