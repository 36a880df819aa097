// Loads, reductions and the exponential, for any number of lanes. Included by stats_kernels.h.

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

INLINE Floats only(Ints where, Floats value) { return where ? value : Floats{}; }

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

// With 32 registers, a loop holds its constants, its sums and the exponentials that it adds up.
// With 16, it is quicker to exponentiate a whole run and then to add it up in a second loop.
constexpr int kStretch = kLanes == 16 ? kAbreast : kRun / kLanes;
#define STRETCH(j) STEPDIV_PRAGMA(GCC unroll 4) for (int j = 0; j < kStretch; ++j)

// Evaluates a polynomial, given from its highest power down.
template <int count>
INLINE void horner(const float (&terms)[count], const Floats (&x)[kAbreast], Floats (&out)[kAbreast]) {
  ABREAST(j) out[j] = splat(terms[0]);
  STEPDIV_PRAGMA(GCC unroll 8) for (int term = 1; term < count; ++term) {
    ABREAST(j) out[j] = out[j] * x[j] + terms[term];
  }
}

#ifdef STEPDIV_AVX512
constexpr bool kUnderflowsToZero = true;
#else
constexpr bool kUnderflowsToZero = false;
#endif

// Replaces d with 2^(rate·d + shift), within 2e-7. That exponent must be at most 127 and, if it is
// `bounded` or unless kUnderflowsToZero, at least -125.
template <int shift, bool bounded = false>
INLINE void exponentiate(Floats (&d)[kAbreast], Floats rate) {
  // 2^f for f in [-½, ½], which keeps its digits near 0.
  constexpr float k = kUnderflowsToZero ? int64_t{1} << shift : 1;
  constexpr float kTerms[] = {0.00132647274f * k, 0.00967151288f * k, 0.0555073375f * k,
                              0.240222421f * k,   0.693146978f * k,   k};
  // Adding 1.5·2^23 rounds the exponent to an integer and leaves it in the low bits.
  constexpr float kRound = 0x1.8p23f + (kUnderflowsToZero ? 0 : shift);
  Floats fraction[kAbreast], p[kAbreast];
#ifdef STEPDIV_AVX512
  if constexpr (!bounded) {
    ABREAST(j) d[j] *= rate, fraction[j] = _mm512_reduce_ps(d[j], _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    horner(kTerms, fraction, p);
    // Not `-`, which would be fused with the product above and leave no whole number.
    ABREAST(j) d[j] = _mm512_scalef_ps(p[j], _mm512_sub_round_ps(d[j], fraction[j], _MM_FROUND_CUR_DIRECTION));
    return;
  }
#endif
  Floats rounded[kAbreast];
  ABREAST(j) rounded[j] = d[j] * rate + kRound;
  ABREAST(j) fraction[j] = d[j] * rate - (rounded[j] - kRound);
  horner(kTerms, fraction, p);
#ifdef STEPDIV_AVX512
  ABREAST(j) d[j] = _mm512_scalef_ps(p[j], rounded[j] - kRound);
#else
  ABREAST(j) d[j] = (Floats)((Bits)p[j] + ((Bits)rounded[j] << 23));
#endif
}

// Replaces x with ln x, within 3e-7 of its value. 0 gives about -88.
INLINE void logarithm(Floats (&x)[kAbreast]) {
  constexpr float kTerms[] = {-0.100824414f, 0.161806108f, -0.172432486f, 0.199068724f,
                              -0.24971226f,  0.333347151f, -0.500003235f, 1.0f};
  constexpr int32_t kRootHalf = 0x3f3504f3;
  Ints exponent[kAbreast];
  Floats p[kAbreast];
  ABREAST(j) exponent[j] = ((Ints)x[j] - kRootHalf) >> 23;
  ABREAST(j) x[j] = (Floats)((Bits)x[j] - ((Bits)exponent[j] << 23)) - 1;
  horner(kTerms, x, p);
  ABREAST(j) x[j] = __builtin_convertvector(exponent[j], Floats) * float(1 / kLog2E) + p[j] * x[j];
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

// As `stage`, without the extremes.
const float* as_floats(Span x, float* buffer) {
  if (x.dtype == kFloat32) return reinterpret_cast<const float*>(whole_runs(x, buffer, nullptr));
  alignas(64) char halves[kBlock * 2];
  const char* from = whole_runs(x, buffer, halves);
  for (int64_t i = 0; i < padded(x.length); i += kLanes)
    store(buffer + i, x.dtype == kBfloat16 ? load_bf16(from + 2 * i) : load_fp16(from + 2 * i));
  return buffer;
}

// Fetches the block after `x` while `x` is being exponentiated, so memory and arithmetic overlap.
// Prefetching past the end of a tensor is harmless.
struct Lookahead {
  uintptr_t next;
  int64_t size;
};

INLINE Lookahead lookahead(Span x) {
  const int64_t size = x.dtype == kFloat32 ? 4 : 2;
  return {reinterpret_cast<uintptr_t>(x.data) + x.length * size, size};
}

INLINE Lookahead lookahead(const float* block) { return {reinterpret_cast<uintptr_t>(block + kBlock), 4}; }

// What is a block ahead of the kAbreast vectors from entry i.
INLINE void prefetch(Lookahead ahead, int64_t i) {
  const char* first = reinterpret_cast<const char*>(ahead.next + i * ahead.size);
  for (int line = 0; line < kAbreast * kLanes; line += 16) __builtin_prefetch(first + line * ahead.size, 0, 2);
}

// How a block's entries x become 2^(rate·(x - max) + shift).
struct Exponent {
  Floats max, rate, lowest;
};

template <int shift>
INLINE Exponent exponent(float max, float rate) {
  return {splat(max), splat(rate), splat((-125.0f - shift) / rate)};
}

// Whether a block has no masked entry and none that underflows, so that it need not be `careful`.
INLINE bool is_plain(const Staged& block, const Exponent& by) {
  return block.min > kMasked && block.min - block.max > by.lowest[0];
}

// The exponentials of the stretch from entry i, with 0 for those masked.
template <bool careful, int shift>
INLINE void exponentiate_stretch(const float* values, int64_t i, const Exponent& by, Lookahead ahead,
                                 Floats (&out)[kStretch]) {
  for (int first = 0; first < kStretch; first += kAbreast) {
    prefetch(ahead, i + first * kLanes);
    Floats e[kAbreast];
    const float* x = values + i + first * kLanes;
    ABREAST(j) e[j] = careful && !kUnderflowsToZero ? larger(load(x + j * kLanes) - by.max, by.lowest) : load(x + j * kLanes) - by.max;
    exponentiate<shift, !careful>(e, by.rate);
    ABREAST(j) out[first + j] = careful ? only(load(x + j * kLanes) > kMasked, e[j]) : e[j];
  }
}
