// A tracker's update: a row's statistics, the step rule, and its probabilities added to its step.
#include <cmath>
#include <cstring>

#include "ops.h"

namespace stepdiv {
namespace {

struct Exps;

int32_t& field(const TrackerState& t, Field name, int64_t slot) { return t.fields[name * t.slots + slot]; }

void commit(const TrackerState& t, const Row& row, int64_t slot, int64_t token, int32_t flags, Record& record) {
  const Move move = follow_rule(t, field(t, kRuleState, slot), token, flags);
  field(t, kRuleState, slot) = move.rule_state;
  if (move.opens) ++field(t, kStep, slot), field(t, kTokensInStep, slot) = 0;
  const bool first = field(t, kTokensInStep, slot)++ == 0;
  record.slot = slot;
  record.token = token;
  record.step = field(t, kStep, slot);
  record.stamp += move.include;

  float* exps = scratch<float, Exps>(row.blocks() * kBlock);
  float* step = t.sums + (slot * t.depth + record.step % t.depth) * t.classes * t.width;
  const RowTotals totals = reduce_row(row, token, t.scale, t.confidence_k, exps, record.stats);
  for (int64_t c = 0; c < t.classes; ++c) {
    const double weight = move.include ? std::ldexp(t.weights[c * t.width + token], kSumShift) : 0;
    float* sums = step + c * t.width;
    if (weight == 0) {
      if (first) std::fill(sums, sums + t.width, 0.0f);
    } else if (totals.broken) {
      std::fill(sums, sums + t.width, NAN);
    } else {
      row.each_block([&](int64_t b) {
        row.runtime.kernels->accumulate(exps + b * kBlock, row.block(b).length,
                                        std::sqrt(weight * totals.shares[b]), first, sums + b * kBlock);
      });
    }
  }
}

// `to` has the dtype of `from`, or else float32.
void copy_row(const Row& from, const Row& to) {
  from.each_block([&](int64_t b) {
    const Span source = from.block(b);
    char* target = const_cast<char*>(to.block(b).data);
    const int64_t size = to.dtype == kFloat32 ? 4 : 2;
    if (source.dtype == to.dtype && source.stride == 1) std::memcpy(target, source.data, size * source.length);
    else if (to.dtype == kFloat32) from.runtime.kernels->widen(source, reinterpret_cast<float*>(target));
    else for (int64_t i = 0; i < source.length; ++i) std::memcpy(target + 2 * i, source.data + 2 * i * source.stride, 2);
  });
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
    const bool ready = !batch.late || field(t, kWaiting, slot) == kItsToken;
    const int64_t token = batch.tokens ? batch.tokens[r * batch.token_stride] : kPadding;
    if (ready && token != kPadding && field(t, kRuleState, slot) != kEnded) {
      const Row row = batch.late ? Row(on, pending, slot) : Row(on, batch.logits, r);
      commit(t, row, slot, token, batch.flags ? batch.flags[r] : int{kChosen}, record);
    }
    const bool observes = batch.late && batch.logits.data && field(t, kRuleState, slot) != kEnded;
    field(t, kWaiting, slot) = observes ? kItsToken : kNothing;
    if (!observes) return;
    copy_row(Row(on, batch.logits, r), Row(on, pending, slot));
  });
}

}  // namespace stepdiv
