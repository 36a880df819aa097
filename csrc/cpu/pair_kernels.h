// The kernels of blocks.h that compare two rows, compiled once for each instruction set after
// stats_kernels.h.

// How entries become √exp(scale·d). The root of anything lower would square to exactly 0.
INLINE Exponent root_exponent(float max, float scale) {
  return {splat(max), splat(scale * float(kLog2E / 2)), splat(-110.0f / scale)};
}

// Unless `all`, it sums only the normalisers and what KL(p ‖ q) needs.
template <bool careful, bool all, bool keep>
void sum_pair(const Staged* staged, const Lookahead* next, float scale, float* roots_p, float* roots_q,
              SideStats* out) {
  const float* values[2] = {staged[0].values, staged[1].values};
  const Exponent by[2] = {root_exponent(staged[0].max, scale), root_exponent(staged[1].max, scale)};
  const Lookahead ahead[2] = {next[0], next[1]};
  Floats e_sum[2]{}, ed_sum[2]{}, ee_sum[2]{}, gap_sum[2]{};
  Ints any[2]{}, uncovered[2]{};
  for (int64_t run = 0, length = staged->length; run < length; run += kRun) {
    Floats e_run[2]{}, ed_run[2]{}, ee_run[2]{}, gap_run[2]{};
    for (int64_t i = run; i < run + kRun; i += kStretch * kLanes) {
      Floats roots[2][kStretch];
      exponentiate_stretch<careful, 0>(values[0], i, by[0], ahead[0], roots[0]);
      exponentiate_stretch<careful, 0>(values[1], i, by[1], ahead[1], roots[1]);
      STRETCH(j) {
        Floats d[2];
        Ints live[2];
        for (int side = 0; side < 2; ++side) {
          const Floats x = load(values[side] + i + j * kLanes);
          live[side] = ~(x <= kMasked);
          d[side] = careful ? only(live[side], x - by[side].max) : x - by[side].max;
        }
        const Floats gap = d[0] - d[1];
        for (int side = 0; side < 2; ++side) {
          const Floats e = roots[side][j] * roots[side][j];
          e_run[side] += e;
          if (all) ed_run[side] += e * d[side], ee_run[side] += e * e;
          if (all || side == 0) gap_run[side] += e * gap;
          if (careful) any[side] |= live[side], uncovered[side] |= live[side] & ~live[1 - side];
        }
      }
      if (keep) STRETCH(j) store(roots_p + i + j * kLanes, roots[0][j]), store(roots_q + i + j * kLanes, roots[1][j]);
    }
    for (int side = 0; side < 2; ++side) {
      e_sum[side] += e_run[side], ed_sum[side] += ed_run[side];
      ee_sum[side] += ee_run[side], gap_sum[side] += gap_run[side];
    }
  }
  for (int side = 0; side < 2; ++side) {
    out[side] = {staged[side].max, total(e_sum[side]), total(ed_sum[side]), total(ee_sum[side]),
                 total(gap_sum[side]) * (side ? -1 : 1),
                 !careful || total(__builtin_convertvector(any[side], Floats)) != 0,
                 careful && total(__builtin_convertvector(uncovered[side], Floats)) != 0};
  }
}

template <bool careful>
INLINE auto pair_summer(bool all, bool keep) {
  return all ? (keep ? sum_pair<careful, true, true> : sum_pair<careful, true, false>)
             : (keep ? sum_pair<careful, false, true> : sum_pair<careful, false, false>);
}

void pair_stats(Span p, Span q, float scale, bool all, float* roots_p, float* roots_q, SideStats* out) {
  alignas(64) float buffers[2][kBlock];
  const Staged blocks[2] = {stage(p, buffers[0]), stage(q, buffers[1])};
  const Lookahead ahead[2] = {lookahead(p), lookahead(q)};
  bool plain = true;
  for (const Staged& block : blocks) plain &= is_plain(block, root_exponent(block.max, scale));
  (plain ? pair_summer<false>(all, roots_p) : pair_summer<true>(all, roots_p))(blocks, ahead, scale, roots_p,
                                                                                roots_q, out);
}

// Calls add(a, b) with kAbreast vectors of √p and √q at a time, and totals the `count` sums that it adds to.
template <int count, typename Add>
INLINE void sum_roots(const Roots roots, float* const (&totals)[count], Add add) {
  const Lookahead ahead[2] = {lookahead(roots.p), lookahead(roots.q)};
  Floats sums[count]{};
  for (int64_t run = 0; run < roots.length; run += kRun) {
    Floats of_run[count]{};
    for (int64_t i = run; i < run + kRun; i += kAbreast * kLanes) {
      prefetch(ahead[0], i), prefetch(ahead[1], i);
      // The tiny addend keeps 0/0 out of a ratio, and vanishes when it is squared.
      Floats a[kAbreast], b[kAbreast];
      ABREAST(j) a[j] = load(roots.p + i + j * kLanes) * roots.factor_p + 0x1p-100f;
      ABREAST(j) b[j] = load(roots.q + i + j * kLanes) * roots.factor_q + 0x1p-100f;
      add(a, b, of_run);
    }
    for (int k = 0; k < count; ++k) sums[k] += of_run[k];
  }
  for (int k = 0; k < count; ++k) *totals[k] = total(sums[k]);
}

using Abreast = const Floats (&)[kAbreast];

// An entry's share of KL(p ‖ m) − JS at a beta of ½: the larger side's p·ln(p/m) less the entry's
// share of JS, and negative if that side is q. With s the smaller root over the larger, that
// logarithm is ln 2 − ln(1 + s²), here within 3e-7.
INLINE void add_skews(Abreast a, Abreast b, Abreast s, Abreast js, Floats& sum) {
  constexpr float kTerms[] = {-0.0107644883f, 0.0551451197f, -0.13467444f,  0.225897959f,
                              -0.328242189f,  0.499471783f,  -0.999981138f, float(1 / kLog2E)};
  Floats squares[kAbreast], logs[kAbreast];
  ABREAST(j) squares[j] = s[j] * s[j];
  horner(kTerms, squares, logs);
  ABREAST(j) sum += a[j] > b[j] ? a[j] * a[j] * logs[j] - js[j] : only(a[j] < b[j], js[j] - b[j] * b[j] * logs[j]);
}

// Σ (√p − √q)², and with it JS by the rational fit of layout.h, Σ pq, or both. Multiplications bound
// this loop, so each polynomial is divided by its first term, and the total is scaled instead.
template <JsSums js, bool cosine>
void sum_distances(const Roots& roots, PairSums* out) {
  static constexpr float kScale = js_above(0) / js_below(0);
  float* const totals[] = {&out->squares, &out->js, &out->pq, &out->skew};
  sum_roots(roots, totals, [](Abreast a, Abreast b, Floats* sums) INLINED {
    constexpr float u = js_above(0), v = js_below(0);
    constexpr float kAbove[] = {1, js_above(1) / u, js_above(2) / u, js_above(3) / u, js_above(4) / u};
    constexpr float kBelow[] = {1, js_below(1) / v, js_below(2) / v, js_below(3) / v, js_below(4) / v};
    Floats ratio[kAbreast], above[kAbreast], below[kAbreast], terms[kAbreast];
    ABREAST(j) ratio[j] = smaller(a[j], b[j]) / larger(a[j], b[j]);
    horner(kAbove, ratio, above), horner(kBelow, ratio, below);
    ABREAST(j) {
      const Floats square = (a[j] - b[j]) * (a[j] - b[j]), product = a[j] * b[j], fit = above[j] / below[j];
      sums[0] += square;
      if (js != kNoJs) sums[1] += square * fit;
      if (cosine) sums[2] += product * product;
      terms[j] = square * (fit * kScale);  // sharing the product above would unfuse it, and change its bits
    }
    if (js == kJsAndSkew) add_skews(a, b, ratio, terms, sums[3]);
  });
  out->js *= kScale;
}

template <bool cosine>
INLINE auto distance_summer(JsSums js) {
  return js == kNoJs ? sum_distances<kNoJs, cosine>
         : js == kJsAlone ? sum_distances<kJsAlone, cosine>
                          : sum_distances<kJsAndSkew, cosine>;
}

void pair_distances(const Roots& roots, JsSums js, bool cosine, PairSums* out) {
  (cosine ? distance_summer<true>(js) : distance_summer<false>(js))(roots, out);
}

// ln(p/m) from √p and √q, where p has the share `beta` of m. It is exactly 0 where they are equal.
INLINE void log_over_mixture(Abreast a, Abreast b, float beta, float rest, Floats (&ratio)[kAbreast],
                             Floats (&logs)[kAbreast]) {
  ABREAST(j) {
    const Floats p = a[j] * a[j], m = beta * p + (rest * b[j] * b[j] + 0x1p-126f);
    logs[j] = ratio[j] = a[j] == b[j] ? splat(1) : p / m;
  }
  logarithm(logs);
}

// With u = p/m, an entry adds m·(u·ln u − u + 1), whose last two terms cancel the rounding of u.
float kl_to_mixture(const Roots& roots, float beta, float rest) {
  float kl;
  sum_roots(roots, {&kl}, [=](Abreast a, Abreast b, Floats* sum) INLINED {
    Floats u[kAbreast], logs[kAbreast];
    log_over_mixture(a, b, beta, rest, u, logs);
    ABREAST(j) *sum += (beta * a[j] * a[j] + rest * b[j] * b[j]) * (u[j] * logs[j] - (u[j] - 1));
  });
  return kl;
}
