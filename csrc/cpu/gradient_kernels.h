// The backward kernels that blocks.h declares, compiled once for each instruction set after
// block_kernels.h. They are given the row's maximum, so they need not look for the block's.

// As `stage`, without the extremes.
const float* as_floats(Span x, float* buffer) {
  if (x.dtype == kFloat32) return reinterpret_cast<const float*>(whole_runs(x, buffer, nullptr));
  alignas(64) char halves[kBlock * 2];
  const char* from = whole_runs(x, buffer, halves);
  for (int64_t i = 0; i < padded(x.length); i += kLanes)
    store(buffer + i, x.dtype == kBfloat16 ? load_bf16(from + 2 * i) : load_fp16(from + 2 * i));
  return buffer;
}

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

// Writes ln(p/m) of the larger side for a run, and exactly 0 where the sides are equal.
INLINE void logs_of_run(const float (&roots)[2][kRun], float* out) {
  for (int64_t i = 0; i < kRun; i += kAbreast * kLanes) {
    Floats a[kAbreast], b[kAbreast], logs[kAbreast];
    ABREAST(j) a[j] = load(roots[0] + i + j * kLanes), b[j] = load(roots[1] + i + j * kLanes);
    ABREAST(j) logs[j] = smaller(a[j], b[j]) / (larger(a[j], b[j]) + 0x1p-100f);
    log_over_mean(logs);
    ABREAST(j) store(out + i + j * kLanes, only(a[j] != b[j], logs[j]));
  }
}

// One run of one side, where x and a are its own logits and roots, and y and b the other's.
// Unless `all`, only the two KLs have weight.
template <bool all>
Floats side_terms(const float* own, const float* other, const float* own_roots, const float* other_roots,
                  const float* logs, const SideSlope s, float other_max, float* terms, float* ps) {
  const Floats masked = splat(kMasked);
  Floats sum{};
  for (int64_t i = 0; i < kRun; i += kLanes) {
    const Floats d = larger(load(own + i), masked) - s.max, y = load(other + i);
    const Floats a = load(own_roots + i), b = load(other_roots + i);
    const Floats p = a * a, q = b * b, apart = a - b;
    Floats term = p * s.kl * (d - (larger(y, masked) - s.pivot)) + apart * (s.reverse_kl * (a + b));
    if (all) {
      const Floats gap = only(a < b, d - (y - other_max) - s.log_ratio);
      const Floats of_p = s.js * (load(logs + i) + gap) + (s.cross * q - (s.square * p + s.total));
      term += p * of_p + p * s.entropy * d + s.hellinger * a * apart;
    }
    store(terms + i, term);
    if (ps) store(ps + i, p);
    sum += term;
  }
  return sum;
}

void pair_terms(Span p, Span q, const SideSlope* slopes, const SideTerms* out, float* totals) {
  alignas(64) float buffers[2][kBlock], roots[2][kRun], logs[kRun] = {};
  const float* values[2] = {as_floats(p, buffers[0]), as_floats(q, buffers[1])};
  const Lookahead ahead[2] = {lookahead(p), lookahead(q)};
  Floats sums[2]{};
  for (int64_t run = 0; run < p.length; run += kRun) {
    for (int side = 0; side < 2; ++side) {
      exponentiate_run<true, 0>(values[side], splat(slopes[side].max), splat(kLog2E / 2), splat(kLowestRoot),
                                ahead[side], run, roots[side]);
      for (int64_t i = 0; i < kRun; i += kLanes) store(roots[side] + i, load(roots[side] + i) * slopes[side].norm);
    }
    if (slopes->js != 0) logs_of_run(roots, logs);
    for (int side = 0; side < 2; ++side) {
      if (!out[side].terms) continue;
      sums[side] += (slopes->only_kls ? side_terms<false> : side_terms<true>)(
          values[side] + run, values[1 - side] + run, roots[side], roots[1 - side], logs, slopes[side],
          slopes[1 - side].max, out[side].terms + run, out[side].p ? out[side].p + run : nullptr);
    }
  }
  for (int side = 0; side < 2; ++side) totals[side] = total(sums[side]);
}

void pair_gradient(SideTerms side, int64_t length, float total, float* out) {
  for (int64_t i = 0; i < length; i += kLanes) store(out + i, load(side.terms + i) - total * load(side.p + i));
}
