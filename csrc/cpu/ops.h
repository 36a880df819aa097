// The CPU ops. Each reduces a row's blocks with the vector kernels, and merges them in double.
#pragma once

#include "runtime.h"

namespace stepdiv {

// What a row's blocks merge to, for whoever wants to normalise their exponentials.
struct RowTotals {
  const double* shares;  // what turns each block's e into p; valid until this thread's next row
  bool broken;
};

// Fills `stats`, and `exps` and `saved` if they are set.
// A token outside the width gives a NaN logprob.
RowTotals reduce_row(const Row& row, int64_t token, double scale, int64_t k, float* exps, float* stats,
                     SavedRow* saved = nullptr);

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

}  // namespace stepdiv
