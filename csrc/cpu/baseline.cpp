// Four lanes with no special instructions: SSE2 on x86-64, NEON on Arm.
#include "prelude.h"

namespace stepdiv {
namespace {

constexpr int kLanes = 4;
#include "vector_types.h"

typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));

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
INLINE Floats larger(Floats a, Floats b) { return vmaxnmq_f32(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return vminnmq_f32(a, b); }
#else
INLINE Floats load_fp16(const char* from) {
  const Bits half = load_halves(from), size = half & 0x7fff;
  const Bits normal = (size << 13) + (size >= 0x7c00 ? Bits{} + (224 << 23) : Bits{} + (112 << 23));
  const Floats subnormal = __builtin_convertvector((Ints)size, Floats) * 0x1p-24f;
  return (Floats)((size < 0x400 ? (Bits)subnormal : normal) | (half & 0x8000) << 16);
}
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
#endif

INLINE uint32_t lanes_above(Floats a, Floats b) {
  const Ints set = (a > b) & Ints{1, 2, 4, 8};
  return set[0] | set[1] | set[2] | set[3];
}

#include "block_kernels.h"

}  // namespace

const BlockKernels kBaseline = STEPDIV_BLOCK_KERNELS("baseline");

}  // namespace stepdiv
