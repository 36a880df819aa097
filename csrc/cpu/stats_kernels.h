// The kernels of blocks.h that reduce one row, compiled once for each instruction set.
//
// A block with no masked entry and no underflow takes a plain loop; any other takes the `careful`
// one. A NaN or +inf makes d NaN in either, and the sums carry that to the row.

#include "vector_math.h"

constexpr float kShrink = 1.0 / (int64_t{1} << kSumShift);

// With a `centre`, the sum of e·d² is taken around it.
template <bool careful, bool centred = false>
void sum_block(const Staged block, Lookahead ahead, const Exponent by, BlockStats* out, float centre = 0) {
  Floats e_sum{}, ed_sum{}, edd_sum{}, d_sum{};
  Ints minus_count{};
  for (int64_t run = 0; run < block.length; run += kRun) {
    Floats e_run[2]{}, ed_run[2]{}, edd_run[2]{}, d_run[2]{};
    for (int64_t i = run; i < run + kRun; i += kStretch * kLanes) {
      Floats e[kStretch];
      exponentiate_stretch<careful, kSumShift>(block.values, i, by, ahead, e);
      for (int first = 0; first < kStretch; first += kAbreast) {
        ABREAST(j) {
          const Floats x = load(block.values + i + (first + j) * kLanes);
          Floats d = x - by.max;
          if (careful) {
            const Ints live = ~(x <= kMasked);
            minus_count += live;
            d = only(live, d);
          }
          d_run[j % 2] += careful ? d * kShrink : d;
          if (careful) d = larger(d, by.lowest);
          if (centred) d -= centre;
          const Floats ed = e[first + j] * d;
          e_run[j % 2] += e[first + j], ed_run[j % 2] += ed, edd_run[j % 2] += ed * d;
        }
      }
    }
    e_sum += e_run[0] + e_run[1], ed_sum += ed_run[0] + ed_run[1];
    edd_sum += edd_run[0] + edd_run[1], d_sum += d_run[0] + d_run[1];
  }
  out->count = careful ? -total(__builtin_convertvector(minus_count, Floats)) : block.length;
  out->e = total(e_sum), out->ed = total(ed_sum), out->edd = total(edd_sum);
  out->d = total(d_sum) * (careful ? 1 : kShrink);
}

void stats(Span x, float rate, BlockStats* out) {
  alignas(64) float buffer[kBlock];
  const Staged block = stage(x, buffer);
  out->max = block.max;
  for (int i = 0; i < kGroupsInBlock; ++i) out->group_max[i] = block.group_max[i];
  const Exponent by = exponent<kSumShift>(block.max, rate);
  (is_plain(block, by) ? sum_block<false> : sum_block<true>)(block, lookahead(x), by, out, 0);
}

float spread(Span x, float rate, float centre) {
  alignas(64) float buffer[kBlock];
  const Staged block = stage(x, buffer);
  BlockStats sums;
  sum_block<true, true>(block, lookahead(x), exponent<kSumShift>(block.max, rate), &sums, centre);
  return sums.edd;
}

int64_t above(Span x, float floor, float* out) {
  alignas(64) float buffer[kBlock];
  const Staged block = stage(x, buffer);
  const Floats floors = splat(floor);
  int64_t found = 0;
  for (int64_t i = 0; i < block.length; i += kLanes) {
    for (uint32_t set = lanes_above(load(block.values + i), floors); set; set &= set - 1)
      out[found++] = block.values[i + __builtin_ctz(set)];
  }
  return found;
}

void widen(Span x, float* out) {
  alignas(64) float buffer[kBlock];
  __builtin_memcpy(out, stage(x, buffer).values, x.length * sizeof(float));
}
