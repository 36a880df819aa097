// The one body of the kernels that blocks.h declares, compiled once for each instruction set.
//
// A block with no masked entry and no underflow takes a plain loop; any other takes the `careful`
// one. A NaN or +inf makes d NaN in either, and the sums carry that to the row.

#include "vector_math.h"

constexpr float kLowestExponent = -125.0f - kSumShift;
constexpr int kLine = 16 / kLanes;  // vectors in a cache line of floats

template <bool careful, bool keep>
INLINE void sum_block(const Staged& block, Lookahead ahead, float rate, float* exps, BlockStats* out) {
  const Floats max = splat(block.max), rates = splat(rate), lowest = splat(kLowestExponent / rate);
  Floats e_sum{}, ed_sum{}, edd_sum{}, d_sum{};
  Ints minus_masked{};
  for (int64_t run = 0; run < block.length; run += kRun) {
    Floats e_run{}, ed_run{}, edd_run{}, d_run{};
    for (int64_t line = run; line < run + kRun; line += kLine * kLanes) {
      prefetch(ahead, line);
      for (int j = 0; j < kLine; ++j) {
        const int64_t i = line + j * kLanes;
        const Floats x = load(block.values + i);
        Floats d = x - max, e;
        if (careful) {
          const Ints masked = x <= kMasked;
          minus_masked += masked;
          d = (Floats)((Ints)d & ~masked);
          d_run += d * 0x1p-32f;
          d = larger(d, lowest);
          e = (Floats)((Ints)power_of_two<kSumShift>(d, rates) & ~masked);
        } else {
          d_run += d;
          e = power_of_two<kSumShift>(d, rates);
        }
        if (keep) store(exps + i, e);
        const Floats ed = e * d;
        e_run += e;
        ed_run += ed;
        edd_run += ed * d;
      }
    }
    e_sum += e_run, ed_sum += ed_run, edd_sum += edd_run, d_sum += d_run;
  }
  static_assert(kSumShift == 32);
  out->count = block.length + total(__builtin_convertvector(minus_masked, Floats));
  out->e = total(e_sum), out->ed = total(ed_sum), out->edd = total(edd_sum);
  out->d = total(d_sum) * (careful ? 1.0f : 0x1p-32f);
}

void stats(Span x, float rate, float* exps, BlockStats* out) {
  alignas(64) float buffer[kBlock];
  const Staged block = stage(x, buffer);
  const Lookahead ahead = lookahead(x);
  out->max = block.max;
  for (int i = 0; i < kGroupsInBlock; ++i) out->group_max[i] = block.group_max[i];
  if (block.min > kMasked && (block.min - block.max) * rate > kLowestExponent) {
    if (exps) sum_block<false, true>(block, ahead, rate, exps, out);
    else sum_block<false, false>(block, ahead, rate, exps, out);
  } else {
    if (exps) sum_block<true, true>(block, ahead, rate, exps, out);
    else sum_block<true, false>(block, ahead, rate, exps, out);
  }
}

float spread(Span x, float rate, float max, float centre) {
  alignas(64) float buffer[kBlock];
  const Staged block = stage(x, buffer);
  const Floats rates = splat(rate), lowest = splat(kLowestExponent / rate);
  Floats sum{};
  for (int64_t run = 0; run < block.length; run += kRun) {
    Floats part{};
    for (int64_t i = run; i < run + kRun; i += kLanes) {
      const Floats value = load(block.values + i), d = larger(value - max, lowest);
      const Floats e = (Floats)((Ints)power_of_two<kSumShift>(d, rates) & (value > kMasked));
      part += e * (d - centre) * (d - centre);
    }
    sum += part;
  }
  return total(sum);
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
    // A run's roots come first and its sums second: together they would not fit in the registers.
    for (int side = 0; side < 2; ++side) {
      const float* values = blocks[side].values;
      float* to = roots[side];
      for (int64_t line = run; line < run + kRun; line += kLine * kLanes) {
        prefetch(ahead[side], line);
        for (int j = 0; j < kLine; ++j) {
          const int64_t i = line + j * kLanes;
          const Floats x = load(values + i), d = x - max[side];
          const Floats root = power_of_two<0>(careful ? larger(d, splat(kLowestRoot)) : d, half_rate);
          store(to + i, careful ? (Floats)((Ints)root & (x > kMasked)) : root);
        }
      }
    }
    Floats e_run[2]{}, ed_run[2]{}, gap_run[2]{};
    for (int64_t i = run; i < run + kRun; i += kLanes) {
      Floats d[2];
      Ints live[2];
      for (int side = 0; side < 2; ++side) {
        const Floats x = load(blocks[side].values + i);
        live[side] = ~(x <= kMasked);
        d[side] = x - max[side];
        if (careful) d[side] = (Floats)((Ints)d[side] & live[side]);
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

PairSums pair_sums(const float* roots_p, const float* roots_q, int64_t length, float factor_p,
                   float factor_q) {
  Floats js{}, squares{}, pq{}, pp{}, qq{};
  for (int64_t run = 0; run < length; run += kRun) {
    // Again two loops, each of which keeps its constants and sums in registers.
    Floats ratios[kRun / kLanes], differences[kRun / kLanes];
    Floats js_run{}, squares_run{}, pq_run{}, pp_run{}, qq_run{};
    for (int64_t j = 0; j < kRun / kLanes; ++j) {
      // The tiny addend keeps 0/0 out of the ratio, and vanishes when it is squared.
      const Floats a = load(roots_p + run + j * kLanes) * factor_p + 0x1p-100f;
      const Floats b = load(roots_q + run + j * kLanes) * factor_q + 0x1p-100f;
      const Floats p = a * a, q = b * b;
      ratios[j] = smaller(a, b) / larger(a, b);
      differences[j] = (a - b) * (a - b);
      pq_run += p * q, pp_run += p * p, qq_run += q * q;
    }
    for (int64_t j = 0; j < kRun / kLanes; ++j) {
      const Floats s = ratios[j];
      js_run += differences[j] * (STEPDIV_JS_ABOVE(s) / STEPDIV_JS_BELOW(s));
      squares_run += differences[j];
    }
    js += js_run, squares += squares_run, pq += pq_run, pp += pp_run, qq += qq_run;
  }
  return {total(js), total(squares), total(pq), total(pp), total(qq)};
}
