// A tracker's update: a row's statistics, the step rule, and its probabilities added to its step.
//
// Logits that come before their token are reduced at once. The next call adds them to their step in
// the same pass that reduces the next logits and copies those over them, so a token costs one trip
// to the logits, one to their copy and one to the step's sums.
#include <cmath>
#include <cstring>
#include <numeric>

#include "ops.h"

namespace stepdiv {
namespace {

// What is known of a row without its token. A slot keeps that of its pending row in `partials`.
struct Reduced {
  float stats[kStats];
  Normaliser normaliser;
};

constexpr int64_t kPartialBytes = 64;  // two halves of PARTIAL_WORDS floats
static_assert(sizeof(Reduced) <= kPartialBytes);

int32_t& field(const TrackerState& t, Field name, int64_t slot) { return t.fields[name * t.slots + slot]; }

// A committed token's probabilities, which are still to be added to its step's sums.
struct Addition {
  float* sums = nullptr;  // null if no token was committed
  const float* weights;   // the token's in each class, a width apart; null if it is excluded
  Normaliser by;
  bool first;

  void add_block(const TrackerState& t, const Row& row, int64_t b) const {
    const Span x = row.block(b);
    for (int64_t c = 0; sums && c < t.classes; ++c) {
      const double weight = weights ? weights[c * t.width] : 0;
      float* to = sums + c * t.width + b * kBlock;
      if (weight == 0) {
        if (first) std::fill(to, to + x.length, 0.0f);
      } else if (std::isnan(by.sum)) {
        std::fill(to, to + x.length, NAN);
      } else {
        row.runtime.kernels->accumulate(x, by.max, t.scale * kLog2E, std::sqrt(weight / by.sum), first, to);
      }
    }
  }
};

Addition commit(const TrackerState& t, const Row& row, const Reduced& reduced, int64_t slot, int64_t token,
                int32_t flags, Record& record) {
  const Move move = follow_rule(t, field(t, kRuleState, slot), token, flags);
  field(t, kRuleState, slot) = move.rule_state;
  if (move.opens) ++field(t, kStep, slot), field(t, kTokensInStep, slot) = 0;
  const bool first = field(t, kTokensInStep, slot)++ == 0;
  record.slot = slot;
  record.token = token;
  record.step = field(t, kStep, slot);
  record.stamp += move.include;
  std::copy(reduced.stats, reduced.stats + kStats, record.stats);
  record.stats[kLogprob] = logprob(row, reduced.normaliser, t.scale, token);
  float* sums = t.sums + (slot * t.depth + record.step % t.depth) * t.classes * t.width;
  return {sums, move.include ? t.weights + token : nullptr, reduced.normaliser, first};
}

// `to` has the dtype of `from`, or else float32.
void copy_block(const Row& from, const Row& to, int64_t b) {
  const Span source = from.block(b);
  char* target = const_cast<char*>(to.block(b).data);
  const int64_t size = to.dtype == kFloat32 ? 4 : 2;
  if (source.dtype == to.dtype && source.stride == 1) std::memcpy(target, source.data, size * source.length);
  else if (to.dtype == kFloat32) from.runtime.kernels->widen(source, reinterpret_cast<float*>(target));
  else for (int64_t i = 0; i < source.length; ++i) std::memcpy(target + 2 * i, source.data + 2 * i * source.stride, 2);
}

}  // namespace

void advance(const Runtime& runtime, const TrackerState& t, const Batch& batch) {
  const Rows pending{t.pending, t.pending_dtype, t.slots, t.width, t.width, 1, nullptr};
  each_row(runtime, batch.logits.count, t.width, [&](int64_t r, const Runtime& on) {
    Record& record = batch.records[r];
    record.slot = -1;
    record.stamp = 2 * batch.launch;
    const int64_t slot = batch.rows ? batch.rows[r] : r;
    if (slot < 0) return;
    const Row drawn_from = batch.late ? Row(on, pending, slot) : Row(on, batch.logits, r);
    Reduced& reduced = *reinterpret_cast<Reduced*>(reinterpret_cast<char*>(t.partials) + slot * kPartialBytes);
    const auto reduce = [&](const Row& row, auto with_block) {
      reduced.normaliser = reduce_row(row, t.scale, t.confidence_k, reduced.stats, nullptr, with_block);
    };

    Addition addition;
    const bool ready = !batch.late || field(t, kWaiting, slot) == kItsToken;
    const int64_t token = batch.tokens ? batch.tokens[r * batch.token_stride] : kPadding;
    if (ready && token != kPadding && field(t, kRuleState, slot) != kEnded) {
      if (!batch.late) reduce(drawn_from, [](int64_t) {});
      addition = commit(t, drawn_from, reduced, slot, token, batch.flags ? batch.flags[r] : int{kChosen}, record);
    }
    const bool observes = batch.late && batch.logits.data && field(t, kRuleState, slot) != kEnded;
    field(t, kWaiting, slot) = observes ? kItsToken : kNothing;
    if (observes) {
      const Row next(on, batch.logits, r);
      reduce(next, [&](int64_t b) { addition.add_block(t, drawn_from, b), copy_block(next, drawn_from, b); });
    } else if (addition.sums) {
      drawn_from.each_block([&](int64_t b) { addition.add_block(t, drawn_from, b); });
    }
  });
}

void log_normalise(const Runtime& runtime, const Rows& sums, const Rows& out) {
  each_row(runtime, sums.count, sums.width, [&](int64_t r, const Runtime& on) {
    const Row row(on, sums, r);
    float* to = reinterpret_cast<float*>(const_cast<char*>(out.row(r)));
    float* blocks = scratch<float, Addition>(row.blocks());
    row.each_block([&](int64_t b) { blocks[b] = on.kernels->sum(row.block(b)); });
    const float total = std::accumulate(blocks, blocks + row.blocks(), 0.0);
    if (total > 0) row.each_block([&](int64_t b) { on.kernels->log_share(row.block(b), total, to + b * kBlock); });
    else std::fill(to, to + row.width, NAN);
  });
}

}  // namespace stepdiv
