// Four lanes with no special instructions: SSE2 on x86-64, NEON on Arm.
#include "prelude.h"

namespace stepdiv {
namespace {

constexpr int kLanes = 4;
#include "vector_types.h"

INLINE Bits load_halves(const char* from) {
  Halves halves;
  __builtin_memcpy(&halves, from, sizeof halves);
  return __builtin_convertvector(halves, Bits);
}

INLINE Floats load_bf16(const char* from) { return (Floats)(load_halves(from) << 16); }

#ifdef __aarch64__
INLINE Floats load_fp16(const char* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(reinterpret_cast<const uint16_t*>(from))));
}
INLINE void store_fp16(char* to, Floats value) {
  vst1_u16(reinterpret_cast<uint16_t*>(to), vreinterpret_u16_f16(vcvt_f16_f32(value)));
}
INLINE Floats larger(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminnmq_f32(a, b); }
#else
INLINE Floats load_fp16(const char* from) {
  const Bits half = load_halves(from), size = half & 0x7fff;
  const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + (224 << 23) : Bits{} + (112 << 23));
  const Floats subnormal = __builtin_convertvector((Ints)size, Floats) * 0x1p-24f;
  return (Floats)((size < 0x400 ? (Bits)subnormal : normal) | (half & 0x8000) << 16);
}
INLINE void store_fp16(char* to, Floats value) {
  const Bits size = (Bits)value & 0x7fffffff;
  const Bits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)((Floats)size + 0.5f) - (126 << 23);  // a float near 0.5 has steps of 2^-24
  const Bits beyond = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits half = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : beyond;
  store_halves(to, half | ((Bits)value >> 16 & 0x8000));
}
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
#endif

INLINE uint32_t lanes_above(Floats a, Floats b) {
  const Ints set = (a > b) & Ints{1, 2, 4, 8};
  return set[0] | set[1] | set[2] | set[3];
}

#include "stats_kernels.h"
#include "step_kernels.h"
#include "pair_kernels.h"
#include "gradient_kernels.h"

}  // namespace

const BlockKernels kBaseline = STEPDIV_BLOCK_KERNELS("baseline");

}  // namespace stepdiv
