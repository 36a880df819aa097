// The one body of the kernels that blocks.h declares, compiled once for each instruction set.
//
// A block with no masked entry and no underflow takes a plain loop; any other takes the `careful`
// one. A NaN or +inf makes d NaN in either, and the sums carry that to the row.

#include "vector_math.h"

constexpr float kLowestExponent = -125.0f - kSumShift;
constexpr float kShrink = 1.0 / (int64_t{1} << kSumShift);

// Writes 2^(rate·d + shift) for a run of entries, with d = x - max, and 0 for those masked.
template <bool careful, int shift>
INLINE void exponentiate_run(const float* values, Floats max, Floats rate, Floats lowest, Lookahead ahead,
                             int64_t run, float* out) {
  for (int64_t i = 0; i < kRun; i += kAbreast * kLanes) {
    prefetch(ahead, run + i);
    Floats e[kAbreast];
    const float* x = values + run + i;
    ABREAST(j) e[j] = careful ? larger(load(x + j * kLanes) - max, lowest) : load(x + j * kLanes) - max;
    exponentiate<shift>(e, rate);
    ABREAST(j) store(out + i + j * kLanes, careful ? only(load(x + j * kLanes) > kMasked, e[j]) : e[j]);
  }
}

// With a `centre`, the sum of e·d² is taken around it.
template <bool careful, bool centred = false>
INLINE void sum_block(const Staged& block, Lookahead ahead, float rate, float* exps, BlockStats* out,
                      float centre = 0) {
  const Floats max = splat(block.max), lowest = splat(kLowestExponent / rate);
  Floats e_sum{}, ed_sum{}, edd_sum{}, d_sum{};
  Ints minus_count{};
  for (int64_t run = 0; run < block.length; run += kRun) {
    alignas(64) float unkept[kRun];
    float* own = exps ? exps + run : unkept;
    exponentiate_run<careful, kSumShift>(block.values, max, splat(rate), lowest, ahead, run, own);
    for (int64_t i = 0; ahead.sums && i < kRun; i += 16) __builtin_prefetch(ahead.sums + run + i, 0, 2);
    Floats e_run[2]{}, ed_run[2]{}, edd_run[2]{}, d_run[2]{};
    for (int64_t i = 0; i < kRun; i += kAbreast * kLanes) {
      ABREAST(j) {
        const Floats x = load(block.values + run + i + j * kLanes), e = load(own + i + j * kLanes);
        Floats d = x - max;
        if (careful) {
          const Ints live = ~(x <= kMasked);
          minus_count += live;
          d = only(live, d);
        }
        d_run[j % 2] += careful ? d * kShrink : d;
        if (careful) d = larger(d, lowest);
        if (centred) d -= centre;
        const Floats ed = e * d;
        e_run[j % 2] += e, ed_run[j % 2] += ed, edd_run[j % 2] += ed * d;
      }
    }
    e_sum += e_run[0] + e_run[1], ed_sum += ed_run[0] + ed_run[1];
    edd_sum += edd_run[0] + edd_run[1], d_sum += d_run[0] + d_run[1];
  }
  out->count = careful ? -total(__builtin_convertvector(minus_count, Floats)) : block.length;
  out->e = total(e_sum), out->ed = total(ed_sum), out->edd = total(edd_sum);
  out->d = total(d_sum) * (careful ? 1 : kShrink);
}

void stats(Span x, float rate, float* exps, const float* sums, BlockStats* out) {
  alignas(64) float buffer[kBlock];
  const Staged block = stage(x, buffer);
  out->max = block.max;
  for (int i = 0; i < kGroupsInBlock; ++i) out->group_max[i] = block.group_max[i];
  const bool plain = block.min > kMasked && (block.min - block.max) * rate > kLowestExponent;
  if (plain) sum_block<false>(block, lookahead(x, sums), rate, exps, out);
  else sum_block<true>(block, lookahead(x, sums), rate, exps, out);
}

float spread(Span x, float rate, float centre) {
  alignas(64) float buffer[kBlock];
  BlockStats sums;
  sum_block<true, true>(stage(x, buffer), lookahead(x), rate, nullptr, &sums, centre);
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

void accumulate(const float* exps, int64_t length, float root, bool overwrite, float* sums) {
  int64_t i = 0;
  if (overwrite) {
    for (; i + kLanes <= length; i += kLanes) store(sums + i, load(exps + i) * root * root);
  } else {
    for (; i + kLanes <= length; i += kLanes) store(sums + i, load(exps + i) * root * root + load(sums + i));
  }
  for (; i < length; ++i) sums[i] = exps[i] * root * root + (overwrite ? 0.0f : sums[i]);
}

void widen(Span x, float* out) {
  alignas(64) float buffer[kBlock];
  __builtin_memcpy(out, stage(x, buffer).values, x.length * sizeof(float));
}

// The root of anything this far below the maximum squares to exactly 0.
constexpr float kLowestRoot = -110.0f;

template <bool careful>
INLINE void sum_pair(const Staged (&blocks)[2], const Lookahead (&ahead)[2], float* const (&roots)[2],
                     SideStats* out) {
  const Floats half_rate = splat(kLog2E / 2), max[2] = {splat(blocks[0].max), splat(blocks[1].max)};
  Floats e_sum[2]{}, ed_sum[2]{}, gap_sum[2]{};
  Ints any[2]{}, uncovered[2]{};
  for (int64_t run = 0; run < blocks[0].length; run += kRun) {
    for (int side = 0; side < 2; ++side)
      exponentiate_run<careful, 0>(blocks[side].values, max[side], half_rate, splat(kLowestRoot), ahead[side], run,
                                   roots[side] + run);
    Floats e_run[2]{}, ed_run[2]{}, gap_run[2]{};
    for (int64_t i = run; i < run + kRun; i += kLanes) {
      Floats d[2];
      Ints live[2];
      for (int side = 0; side < 2; ++side) {
        const Floats x = load(blocks[side].values + i);
        live[side] = ~(x <= kMasked);
        d[side] = x - max[side];
        if (careful) d[side] = only(live[side], d[side]);
      }
      const Floats gap = d[0] - d[1];
      for (int side = 0; side < 2; ++side) {
        const Floats root = load(roots[side] + i), e = root * root;
        e_run[side] += e;
        ed_run[side] += e * d[side];
        gap_run[side] += e * gap;
        if (careful) any[side] |= live[side], uncovered[side] |= live[side] & ~live[1 - side];
      }
    }
    for (int side = 0; side < 2; ++side)
      e_sum[side] += e_run[side], ed_sum[side] += ed_run[side], gap_sum[side] += gap_run[side];
  }
  for (int side = 0; side < 2; ++side) {
    out[side] = {blocks[side].max, total(e_sum[side]), total(ed_sum[side]),
                 total(gap_sum[side]) * (side ? -1 : 1),
                 !careful || total(__builtin_convertvector(any[side], Floats)) != 0,
                 careful && total(__builtin_convertvector(uncovered[side], Floats)) != 0};
  }
}

void pair_stats(Span p, Span q, float* roots_p, float* roots_q, SideStats* out) {
  alignas(64) float buffers[2][kBlock];
  const Staged blocks[2] = {stage(p, buffers[0]), stage(q, buffers[1])};
  const Lookahead ahead[2] = {lookahead(p), lookahead(q)};
  float* const roots[2] = {roots_p, roots_q};
  bool plain = true;
  for (const Staged& block : blocks) plain &= block.min > kMasked && block.min - block.max > kLowestRoot;
  if (plain) sum_pair<false>(blocks, ahead, roots, out);
  else sum_pair<true>(blocks, ahead, roots, out);
}

template <bool with_skew>
INLINE PairSums sum_roots(const float* roots_p, const float* roots_q, int64_t length, float factor_p,
                          float factor_q) {
  Floats js{}, squares{}, pq{}, pp{}, qq{}, skew{};
  for (int64_t run = 0; run < length; run += kRun) {
    // Again two loops, each of which keeps its constants and sums in registers.
    Floats ratios[kRun / kLanes], differences[kRun / kLanes], leads[kRun / kLanes];
    Floats js_run{}, squares_run{}, pq_run{}, pp_run{}, qq_run{};
    for (int64_t j = 0; j < kRun / kLanes; ++j) {
      // The tiny addend keeps 0/0 out of the ratio, and vanishes when it is squared.
      const Floats a = load(roots_p + run + j * kLanes) * factor_p + 0x1p-100f;
      const Floats b = load(roots_q + run + j * kLanes) * factor_q + 0x1p-100f;
      const Floats p = a * a, q = b * b;
      ratios[j] = smaller(a, b) / larger(a, b);
      differences[j] = (a - b) * (a - b);
      if (with_skew) leads[j] = only(a > b, p) - only(a < b, q);
      pq_run += p * q, pp_run += p * p, qq_run += q * q;
    }
    for (int64_t i = 0; i < kRun / kLanes; i += kAbreast) {
      Floats above[kAbreast], below[kAbreast];
      ABREAST(j) above[j] = splat(js_above(0)), below[j] = splat(js_below(0));
      STEPDIV_PRAGMA(GCC unroll 4) for (int term = 1; term < kJsTerms; ++term) {
        ABREAST(j) {
          above[j] = above[j] * ratios[i + j] + js_above(term);
          below[j] = below[j] * ratios[i + j] + js_below(term);
        }
      }
      ABREAST(j) js_run += differences[i + j] * (above[j] / below[j]), squares_run += differences[i + j];
      if (with_skew) ABREAST(j) differences[i + j] *= above[j] / below[j];
    }
    // An entry's skew is the larger side's p·ln(p/m) less its share of js, and negative if that side is q.
    Floats skew_run{};
    for (int64_t i = 0; with_skew && i < kRun / kLanes; i += kAbreast) {
      Floats logs[kAbreast];
      ABREAST(j) logs[j] = ratios[i + j];
      log_over_mean(logs);
      ABREAST(j) skew_run += leads[i + j] * logs[j] - (Floats)((Bits)differences[i + j] | ((Bits)leads[i + j] & 1u << 31));
    }
    skew += skew_run;
    js += js_run, squares += squares_run, pq += pq_run, pp += pp_run, qq += qq_run;
  }
  return {total(js), total(squares), total(pq), total(pp), total(qq), total(skew)};
}

PairSums pair_sums(const float* roots_p, const float* roots_q, int64_t length, float factor_p,
                   float factor_q, bool with_skew) {
  return with_skew ? sum_roots<true>(roots_p, roots_q, length, factor_p, factor_q)
                   : sum_roots<false>(roots_p, roots_q, length, factor_p, factor_q);
}
