// Loads, reductions and the exponential, for any number of lanes. Included by block_kernels.h.

constexpr float kInfinity = __builtin_inff();

// Sums run over this many entries before they join a block's total. Two short chains of additions
// lose far less than one long one.
constexpr int64_t kRun = 32 * kLanes;

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats load(const void* from) {
  Floats value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

INLINE void store(float* to, Floats value) { __builtin_memcpy(to, &value, sizeof value); }

INLINE Floats only(Ints where, Floats value) { return (Floats)(where & (Ints)value); }

template <int dtype>
INLINE Floats load_as(const char* from) {
  return dtype == kFloat32 ? load(from) : dtype == kBfloat16 ? load_bf16(from) : load_fp16(from);
}

// Lane i gets lane i ^ distance.
template <int distance, int... lanes>
INLINE Floats swapped(Floats value, std::integer_sequence<int, lanes...>) {
#ifdef __clang__
  return __builtin_shufflevector(value, value, (lanes ^ distance)...);
#else
  return __builtin_shuffle(value, Ints{(lanes ^ distance)...});
#endif
}

using Lanes = std::make_integer_sequence<int, kLanes>;

template <int distance = kLanes / 2>
INLINE float total(Floats value) {
  if constexpr (distance == 0) return value[0];
  else return total<distance / 2>(value + swapped<distance>(value, Lanes{}));
}

template <int distance = kLanes / 2>
INLINE float largest(Floats value) {
  if constexpr (distance == 0) return value[0];
  else return largest<distance / 2>(larger(value, swapped<distance>(value, Lanes{})));
}

// An exponential is a long chain of dependent instructions, and a processor looks only so far
// ahead. So the loops take several vectors through each link of the chain together.
constexpr int kAbreast = 4;
#define ABREAST(j) STEPDIV_PRAGMA(GCC unroll 8) for (int j = 0; j < kAbreast; ++j)

// Replaces d with 2^(rate·d + shift), within 2e-7, where that exponent is in [-125, 127].
// Adding 1.5·2^23 rounds the exponent to an integer and leaves it in the low bits.
template <int shift>
INLINE void exponentiate(Floats (&d)[kAbreast], Floats rate) {
  constexpr float kRound = 0x1.8p23f + shift;
  constexpr float kTerms[] = {0.0555073375f, 0.240222421f, 0.693146978f, 1.0f};
  Floats rounded[kAbreast], p[kAbreast];
  ABREAST(j) rounded[j] = d[j] * rate + kRound;
  ABREAST(j) d[j] = d[j] * rate - (rounded[j] - kRound);
  ABREAST(j) p[j] = 0.00132647274f * d[j] + 0.00967151288f;
  STEPDIV_PRAGMA(GCC unroll 4) for (const float term : kTerms) {
    ABREAST(j) p[j] = p[j] * d[j] + term;
  }
  ABREAST(j) d[j] = (Floats)((Bits)p[j] + ((Bits)rounded[j] << 23));
}

// Replaces s, the smaller of √p and √q over the larger, with ln 2 - ln(1 + s²), within 3e-7.
// That is ln(p/m) for the larger side.
INLINE void log_over_mean(Floats (&s)[kAbreast]) {
  constexpr float kTerms[] = {-0.0551451197f, 0.13467444f, -0.225897959f, 0.328242189f, -0.499471783f, 0.999981138f};
  Floats sum[kAbreast];
  ABREAST(j) s[j] *= s[j], sum[j] = splat(0.0107644883f);
  STEPDIV_PRAGMA(GCC unroll 8) for (const float term : kTerms) {
    ABREAST(j) sum[j] = sum[j] * s[j] + term;
  }
  ABREAST(j) s[j] = float(1 / kLog2E) - sum[j] * s[j];
}

INLINE int64_t padded(int64_t length) { return (length + kRun - 1) / kRun * kRun; }

// A block as contiguous floats, padded to whole runs with masked entries.
struct Staged {
  const float* values;
  int64_t length;
  float max, min;  // of all but NaN; max is at least kMasked
  float group_max[kGroupsInBlock];
};

template <int dtype, bool copy>
INLINE void scan(const char* from, float* buffer, Staged& block) {
  constexpr int kSize = dtype == kFloat32 ? 4 : 2;
  Floats low[4], top = splat(kMasked);
  for (Floats& value : low) value = splat(kInfinity);
  for (int64_t group = 0; group < kGroupsInBlock; ++group) {
    const int64_t end = (group + 1) * kGroup < block.length ? (group + 1) * kGroup : block.length;
    Floats high[4];
    for (Floats& value : high) value = splat(kMasked);
    for (int64_t i = group * kGroup; i < end; i += 4 * kLanes) {
      for (int j = 0; j < 4; ++j) {
        const Floats x = load_as<dtype>(from + (i + j * kLanes) * kSize);
        if (copy) store(buffer + i + j * kLanes, x);
        high[j] = larger(x, high[j]);
        low[j] = smaller(x, low[j]);
      }
    }
    const Floats group_top = larger(larger(high[0], high[1]), larger(high[2], high[3]));
    block.group_max[group] = largest(group_top);
    top = larger(top, group_top);
  }
  block.max = largest(top);
  block.min = -largest(-smaller(smaller(low[0], low[1]), smaller(low[2], low[3])));
}

// Copies a strided or ragged span, in its own dtype, and pads it with -inf.
template <typename Item>
INLINE void gather(Span x, int64_t length, Item minus_infinity, char* to) {
  constexpr int64_t kSize = sizeof(Item);
  if (x.stride == 1) {
    __builtin_memcpy(to, x.data, x.length * kSize);
  } else {
    for (int64_t i = 0; i < x.length; ++i)
      __builtin_memcpy(to + i * kSize, x.data + i * x.stride * kSize, kSize);
  }
  for (int64_t i = x.length; i < length; ++i) __builtin_memcpy(to + i * kSize, &minus_infinity, kSize);
}

// The span as whole, contiguous runs of its dtype: where it is if it can be, or else in one of the buffers.
INLINE const char* whole_runs(Span x, float* floats, char* halves) {
  const int64_t length = padded(x.length);
  if (x.stride == 1 && x.length == length) return x.data;
  char* to = x.dtype == kFloat32 ? reinterpret_cast<char*>(floats) : halves;
  if (x.dtype == kFloat32) gather<float>(x, length, -kInfinity, to);
  else gather<uint16_t>(x, length, x.dtype == kBfloat16 ? 0xff80 : 0xfc00, to);
  return to;
}

// `buffer` holds kBlock floats. Whole runs of contiguous float32 are read where they are.
Staged stage(Span x, float* buffer) {
  Staged block;
  block.values = buffer;
  block.length = padded(x.length);
  alignas(64) char halves[kBlock * 2];
  const char* from = whole_runs(x, buffer, halves);
  if (x.dtype == kFloat32) {
    block.values = reinterpret_cast<const float*>(from);
    scan<kFloat32, false>(from, buffer, block);
  } else if (x.dtype == kBfloat16) {
    scan<kBfloat16, true>(from, buffer, block);
  } else {
    scan<kFloat16, true>(from, buffer, block);
  }
  return block;
}

// Fetches the block after `x` while `x` is being exponentiated, so memory and arithmetic overlap.
// Prefetching past the end of a tensor is harmless.
struct Lookahead {
  uintptr_t next;
  int64_t size;
  const float* sums;  // if set, the step sums that this block will be added to
};

INLINE Lookahead lookahead(Span x, const float* sums = nullptr) {
  const int64_t size = x.dtype == kFloat32 ? 4 : 2;
  return {reinterpret_cast<uintptr_t>(x.data) + x.length * size, size, sums};
}

INLINE void prefetch(Lookahead ahead, int64_t i) {
  for (int line = 0; line < kAbreast * kLanes; line += 16)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.next + (i + line) * ahead.size), 0, 2);
}
