// The kernels of blocks.h that add a row to its step and close the step, compiled once for each
// instruction set after stats_kernels.h.

// Calls write(i, to) for each `stretch` of floats in a block. A ragged last one goes through a copy.
template <int64_t stretch, typename Write>
INLINE void each_stretch(float* block, int64_t length, Write write) {
  int64_t i = 0;
  for (; i + stretch <= length; i += stretch) write(i, block + i);
  if (i == length) return;
  float last[stretch] = {};
  __builtin_memcpy(last, block + i, (length - i) * sizeof(float));
  write(i, last);
  __builtin_memcpy(block + i, last, (length - i) * sizeof(float));
}

// Exponentiating again hides behind the trip to memory, which keeping the exponentials would lengthen.
void accumulate(Span x, float max, float rate, float root, bool overwrite, float* sums) {
  alignas(64) float buffer[kBlock];
  const float* values = as_floats(x, buffer);
  const Exponent by = exponent<kSumShift>(max, rate);
  const Lookahead ahead = lookahead(x), sums_ahead = lookahead(sums);
  each_stretch<kStretch * kLanes>(sums, x.length, [=](int64_t i, float* to) INLINED {
    Floats e[kStretch];
    exponentiate_stretch<true, kSumShift>(values, i, by, ahead, e);
    for (int first = 0; first < kStretch; first += kAbreast) {
      prefetch(sums_ahead, i + first * kLanes);
      ABREAST(j) {
        float* at = to + (first + j) * kLanes;
        store(at, e[first + j] * root * root + (overwrite ? Floats{} : load(at)));
      }
    }
  });
}

float sum(Span x) {
  const float* values = reinterpret_cast<const float*>(x.data);
  const Lookahead ahead = lookahead(x);
  Floats sums{};
  int64_t run = 0;
  for (; run + kRun <= x.length; run += kRun) {
    Floats of_run[kAbreast]{};
    for (int64_t i = run; i < run + kRun; i += kAbreast * kLanes) {
      prefetch(ahead, i);
      ABREAST(j) of_run[j] += load(values + i + j * kLanes);
    }
    sums += (of_run[0] + of_run[1]) + (of_run[2] + of_run[3]);
  }
  double rest = 0;
  for (; run < x.length; ++run) rest += values[run];
  return total(sums) + rest;
}

void log_share(Span x, float total, float* out) {
  alignas(64) float buffer[kBlock];
  const float* values = as_floats(x, buffer);
  const Lookahead out_ahead = lookahead(out);
  each_stretch<kAbreast * kLanes>(out, x.length, [=](int64_t i, float* to) INLINED {
    prefetch(out_ahead, i);
    Floats p[kAbreast];
    ABREAST(j) p[j] = larger(load(values + i + j * kLanes) / total, splat(0x1p-126f));
    logarithm(p);
    ABREAST(j) store(to + j * kLanes, p[j]);
  });
}
