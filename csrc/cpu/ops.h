// The CPU ops. Each reduces a row's blocks with the vector kernels, and merges them in double.
#pragma once

#include "runtime.h"

namespace stepdiv {

// What a row's blocks merge to, for whoever wants to normalise their exponentials.
struct RowTotals {
  const double* shares;  // what turns each block's e into p; valid until this thread's next row
  bool broken;
};

// Fills `stats`, and `exps` if it is set, while `sums` is prefetched.
// A token outside the width gives a NaN logprob.
RowTotals reduce_row(const Row& row, int64_t token, double scale, int64_t k, float* exps,
                     const float* sums, float* stats);

// `out` is [kStats, rows].
void token_stats(const Runtime& runtime, const Rows& logits, const int64_t* tokens, double scale,
                 int64_t k, float* out);

// `out` is [kMeasures, rows].
void divergences(const Runtime& runtime, const Rows& p, const Rows& q, float* out);

void advance(const Runtime& runtime, const TrackerState& state, const Batch& batch);

}  // namespace stepdiv
