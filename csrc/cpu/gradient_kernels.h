// The backward kernels that blocks.h declares, compiled once for each instruction set after
// pair_kernels.h. They are given the row's maximum, so they need not look for the block's.

INLINE void store_bf16(char* to, Floats value) {
  const Bits bits = (Bits)value, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_halves(to, value == value ? rounded : Bits{} + 0x7fc0);
}

template <int dtype>
INLINE void narrow_to(const float* values, int64_t length, char* out) {
  const auto store_as = dtype == kBfloat16 ? store_bf16 : store_fp16;
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) store_as(out + 2 * i, load(values + i));
  if (i == length) return;
  char last[2 * kLanes];
  store_as(last, load(values + i));
  __builtin_memcpy(out + 2 * i, last, 2 * (length - i));
}

void narrow(const float* values, int64_t length, int dtype, char* out) {
  if (dtype == kFloat32) __builtin_memcpy(out, values, length * sizeof(float));
  else if (dtype == kBfloat16) narrow_to<kBfloat16>(values, length, out);
  else narrow_to<kFloat16>(values, length, out);
}

void stats_gradient(Span span, const StatsSlope& slope, float* out) {
  alignas(64) float buffer[kBlock];
  const float* values = as_floats(span, buffer);
  const StatsSlope s = slope;  // a copy, which `out` cannot alias
  const Floats rate = splat(s.rate), lowest = splat(-125.0f / s.rate);
  const Lookahead ahead = lookahead(span);
  for (int64_t i = 0; i < padded(span.length); i += kAbreast * kLanes) {
    prefetch(ahead, i);
    Floats e[kAbreast], u[kAbreast];
    ABREAST(j) e[j] = larger(load(values + i + j * kLanes) - s.max, lowest), u[j] = e[j] - s.mean;
    ABREAST(j) u[j] = (s.c * u[j] + s.b) * u[j] + s.a;
    exponentiate<0>(e, rate);
    ABREAST(j) store(out + i + j * kLanes, only(~(load(values + i + j * kLanes) <= kMasked), e[j] * u[j] + s.level));
  }
}

// ln(p/q) − KL(p ‖ q), over the scale. A masked entry counts as the highest that is masked.
INLINE Floats log_ratio(Floats x, Floats y, const SideSlope& s) {
  return (larger(x, splat(kMasked)) - s.max) - (larger(y, splat(kMasked)) - s.pivot);
}

// Unless `own_kl`, only KL(q ‖ p) has weight, as it does for a student beside its teacher.
template <bool own_kl>
float kl_terms(const float* x, const float* y, Span p, Span q, const SideSlope s, const SideSlope other,
               float* out) {
  const float rate = s.scale * float(kLog2E), norms[2] = {s.norm * s.norm, other.norm * other.norm};
  const Exponent by[2] = {exponent<0>(s.max, rate), exponent<0>(other.max, rate)};
  const Lookahead ahead[2] = {lookahead(p), lookahead(q)};
  Floats sum{};
  for (int64_t i = 0; i < padded(p.length); i += kStretch * kLanes) {
    Floats e[2][kStretch], terms[kStretch];
    exponentiate_stretch<true, 0>(x, i, by[0], ahead[0], e[0]);
    exponentiate_stretch<true, 0>(y, i, by[1], ahead[1], e[1]);
    STRETCH(j) {
      const Floats own = load(x + i + j * kLanes), a = e[0][j] * norms[0], b = e[1][j] * norms[1];
      Floats term = only(a != b, a - b) * s.reverse_kl;
      // What underflows was raised to 2^-125, which a huge log ratio must not magnify.
      if (own_kl) term += only(e[0][j] > 0x1p-124f, a) * s.kl * log_ratio(own, load(y + i + j * kLanes), s);
      if (own_kl) sum += term;
      terms[j] = only(own > kMasked, term);
    }
    STRETCH(j) __builtin_prefetch(out + i + j * kLanes + 512, 1), store(out + i + j * kLanes, terms[j]);
  }
  return total(sum);
}

float kl_gradient(Span p, Span q, const SideSlope& own, const SideSlope& other, float* out) {
  alignas(64) float buffers[2][kBlock];
  const float *x = as_floats(p, buffers[0]), *y = as_floats(q, buffers[1]);
  return (own.kl != 0 ? kl_terms<true> : kl_terms<false>)(x, y, p, q, own, other, out);
}

// One run of one side, from its own logits and roots and the other's.
template <bool js>
Floats side_terms(const float* own, const float* other, const Floats* own_roots, const Floats* other_roots,
                  const SideSlope s, float* terms, float* ps) {
  Floats sum{};
  for (int64_t i = 0; i < kRun; i += kAbreast * kLanes) {
    Floats a[kAbreast], b[kAbreast], ratio[kAbreast], logs[kAbreast] = {};
    ABREAST(j) a[j] = own_roots[i / kLanes + j], b[j] = other_roots[i / kLanes + j];
    if (js) log_over_mixture(a, b, s.beta, s.rest, ratio, logs);
    ABREAST(j) {
      const Floats x = load(own + i + j * kLanes), y = load(other + i + j * kLanes);
      const Floats p = a[j] * a[j], q = b[j] * b[j], apart = a[j] - b[j];
      const Floats of_p = s.js * logs[j] + (s.cross * q - (s.square * p + s.total));
      const Floats term = p * s.kl * log_ratio(x, y, s) + p * s.entropy * (larger(x, splat(kMasked)) - s.max) +
                          p * of_p + apart * (s.reverse_kl * (a[j] + b[j]) + s.hellinger * a[j]);
      sum += term;
      store(terms + i + j * kLanes, only(x > kMasked, term));
      if (ps) store(ps + i + j * kLanes, p);
    }
  }
  return sum;
}

void pair_terms(Span p, Span q, const SideSlope* slopes, const SideTerms* out, float* totals) {
  alignas(64) float buffers[2][kBlock];
  const float* values[2] = {as_floats(p, buffers[0]), as_floats(q, buffers[1])};
  const Lookahead ahead[2] = {lookahead(p), lookahead(q)};
  Floats sums[2]{}, roots[2][kRun / kLanes];
  for (int64_t run = 0; run < p.length; run += kRun) {
    for (int side = 0; side < 2; ++side) {
      const Exponent by = root_exponent(slopes[side].max, slopes[side].scale);
      const float norm = slopes[side].norm;
      for (int first = 0; first < kRun / kLanes; first += kStretch) {
        Floats e[kStretch];
        exponentiate_stretch<true, 0>(values[side], run + first * kLanes, by, ahead[side], e);
        STRETCH(j) roots[side][first + j] = e[j] * norm;
      }
    }
    for (int side = 0; side < 2; ++side) {
      if (!out[side].terms) continue;
      sums[side] += (slopes[side].js != 0 ? side_terms<true> : side_terms<false>)(
          values[side] + run, values[1 - side] + run, roots[side], roots[1 - side], slopes[side],
          out[side].terms + run, out[side].p ? out[side].p + run : nullptr);
    }
  }
  for (int side = 0; side < 2; ++side) totals[side] = total(sums[side]);
}

void pair_gradient(SideTerms side, int64_t length, float total, float* out) {
  for (int64_t i = 0; i < length; i += kLanes) store(out + i, load(side.terms + i) - total * load(side.p + i));
}
