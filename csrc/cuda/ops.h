// The CUDA ops. Each launches on `stream` and returns at once; a failed launch throws.
#pragma once

#include <string>

#include "../layout.h"

namespace stepdiv {

// Where to launch, and how to cut each row: `slices` blocks of `tiles` tiles.
struct Launch {
  int device;
  uintptr_t stream;
  int slices, tiles;
};

// The type of torch device whose memory the kernels take.
const char* device_type();

// Why the kernels cannot run on this device; empty if they can.
std::string problem_with(int device);

// `partials` is [rows, slices, 8 + k] and `out` is [kStats, rows]. `saved` may be null.
void launch_token_stats(const Launch& on, const Rows& logits, const int64_t* tokens, const Scale& scale, int k,
                        float* partials, float* out, SavedRow* saved);

// `partials` is [rows, slices, 16] and `out` is [kMeasures, rows]. `saved` may be null.
void launch_divergences(const Launch& on, const Rows& p, const Rows& q, const PairOptions& options,
                        float* partials, float* out, SavedSide* saved);

// `tokens` is [rows, count] and `weights` is [rows, 4 + count].
void launch_stats_backward(const Launch& on, const Rows& logits, const SavedRow* saved, const float* weights,
                           const int64_t* tokens, int count, const Scale& scale, const Rows& out);

// The gradient by `own`, which is p if `side` is 0 and q if it is 1. `totals` is [rows, slices].
void launch_divergences_backward(const Launch& on, const Rows& own, const Rows& other, int side,
                                 const PairOptions& options, const SavedSide* saved, const float* weights,
                                 float* totals, const Rows& out);

void launch_advance(const Launch& on, const TrackerState& state, const Batch& batch);

// Both are float32, with contiguous rows.
void launch_log_normalise(const Launch& on, const Rows& sums, const Rows& out);

}  // namespace stepdiv
