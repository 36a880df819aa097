// What Python hands to the native kernels, and the constants that every backend shares.
// stepdiv/core/ops/layout.py states the same orders and values for the Python side.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define STEPDIV_SHARED __host__ __device__ inline
#else
#define STEPDIV_SHARED inline
#endif

namespace stepdiv {

constexpr float kMasked = -65504.0f;  // an entry at or below this has probability 0
constexpr int64_t kPadding = -100;    // the token id that stands for no token
constexpr double kLog2E = 1.4426950408889634;
constexpr float kJsCeiling = 0.69314712f;  // the largest float that is not above ln 2

// Step sums hold probabilities times 2^32, so that those near 2^-126 are not subnormal.
constexpr int kSumShift = 32;

enum Dtype : int { kFloat32, kBfloat16, kFloat16 };

enum Stat : int {
  kLogsumexp, kEntropy, kVarentropy, kSelfCertainty, kMaxLogprob, kMargin, kLogprob,
  kTopKConfidence, kStats
};

enum Measure : int { kKl, kReverseKl, kJs, kHellinger, kCosine, kEntropyDiff, kMeasures };

// What a forward pass saves of a row for the backward one, and of each side of a pair of rows.
// The means are under p and of d = z - max z. A broken row or pair has NaN throughout.
struct SavedRow {
  float max, count, sum, mean, variance;
};

struct SavedSide {
  float max, sum, squares, kl, hellinger, cosine;
  float kl_to_mean;  // KL(own ‖ m), which only the CPU needs
};

// A slot's state is one int32 for each of these.
enum Field : int { kStep, kRuleState, kTokensInStep, kWaiting, kToken, kFlags, kParity, kFields };

// What a slot's pending row of logits is waiting for.
enum Waiting : int { kNothing, kItsToken, kNextLaunch };

// What the caller says of a token.
enum Flag : int { kChosen = 1, kOpensStep = 2 };

constexpr int32_t kEnded = -1;  // the rule state after an end-of-sequence token

// Rows of logits with any strides, counted in elements.
struct Rows {
  const void* data;
  int dtype;
  int64_t count, width, row_stride, column_stride;
  const int64_t* index;  // if set, row r is row index[r] of data

  STEPDIV_SHARED const char* row(int64_t r) const {
    return static_cast<const char*>(data) + (index ? index[r] : r) * row_stride * item_size();
  }
  STEPDIV_SHARED int64_t item_size() const { return dtype == kFloat32 ? 4 : 2; }
};

// 1 / temperature. A row whose scale is 0 is not read, and its results and gradient are 0.
// NaN makes it broken.
struct Scale {
  double all;
  const float* by_row;  // if set, it takes the place of `all`

  STEPDIV_SHARED double of(int64_t r) const { return by_row ? by_row[r] : all; }
};

// How two rows are compared.
struct PairOptions {
  Scale scale;
  int measures;  // a bit for each Measure that is asked for
  double beta;   // p's share of the mixture in JS

  STEPDIV_SHARED bool wants(Measure measure) const { return measures >> measure & 1; }
};

// One committed token, as it travels to the host.
struct Record {
  int32_t slot;  // -1 where the row committed nothing
  int32_t token;
  int32_t step;
  int32_t stamp;  // twice the launch number, plus 1 if the token is included
  float stats[kStats];
};

// A tracker's memory. stepdiv/core/ops/state.py describes each array.
struct TrackerState {
  int32_t* fields;
  float* sums;
  void* pending;
  float* partials;
  const int32_t* kinds;
  const int32_t* moves;
  const float* weights;
  int64_t slots, depth, classes, width, rule_states, slices, confidence_k;
  double scale;
  int pending_dtype;  // that of the logits, or else kFloat32
};

// One launch of a tracker's kernel.
struct Batch {
  Rows logits;             // data is null when only tokens are committed
  const int64_t* tokens;   // null when only logits are observed
  int64_t token_stride;
  const int64_t* rows;     // null for row r in slot r
  const uint8_t* flags;    // null if the model chose every token
  Record* records;
  int32_t launch;
  bool late;  // the tokens were drawn from the logits of the launch before
};

struct Move {
  int32_t rule_state;
  bool opens, include;
};

// Feeds one token to the step rule's automaton. An id outside the width is taken to spell nothing.
STEPDIV_SHARED Move follow_rule(const TrackerState& t, int32_t state, int64_t token, int32_t flags) {
  const bool inside = token >= 0 && token < t.width;
  const int32_t kind = inside ? t.kinds[token] : 0, chosen = flags & kChosen;
  const int32_t move = t.moves[(kind / 2 * 4 + flags) * t.rule_states + state];
  return {kind & chosen ? kEnded : move / 4, (move & 1) != 0, inside && (move & 2)};
}

// An entry adds (√p − √q)² · g(s) to the Jensen-Shannon divergence, where s in [0, 1] is the
// smaller root over the larger. g is a minimax ratio of two polynomials, within 4e-6 of its value. The form
// needs no logarithm and cancels nothing, so it keeps its relative accuracy as p nears q.
constexpr int kJsTerms = 5;  // from the highest power down

STEPDIV_SHARED constexpr float js_above(int term) {
  constexpr float terms[] = {70.6709383f, 213.485168f, 129.509987f, 17.5012306f, 0.346574911f};
  return terms[term];
}

STEPDIV_SHARED constexpr float js_below(int term) {
  constexpr float terms[] = {199.521639f, 324.851094f, 289.148688f, 48.5096636f, 1.0f};
  return terms[term];
}

}  // namespace stepdiv
