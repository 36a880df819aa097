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

// `partials` is [rows, slices, 8 + k] and `out` is [kStats, rows].
void launch_token_stats(const Launch& on, const Rows& logits, const int64_t* tokens, float scale, int k,
                        float* partials, float* out);

// `partials` is [3, rows, slices, 8] and `out` is [kMeasures, rows].
void launch_divergences(const Launch& on, const Rows& p, const Rows& q, float* partials, float* out);

void launch_advance(const Launch& on, const TrackerState& state, const Batch& batch);

}  // namespace stepdiv
