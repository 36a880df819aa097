// Eight lanes: AVX2 with FMA and F16C.
#ifdef __x86_64__
#include "prelude.h"

namespace stepdiv {
STEPDIV_BEGIN_TARGET("avx2,fma,f16c")
namespace {

constexpr int kLanes = 8;
#include "vector_types.h"

INLINE __m128i load_halves(const char* from) { return _mm_loadu_si128((const __m128i*)from); }
INLINE Floats load_bf16(const char* from) {
  return (Floats)((Bits)_mm256_cvtepu16_epi32(load_halves(from)) << 16);
}
INLINE Floats load_fp16(const char* from) { return _mm256_cvtph_ps(load_halves(from)); }
INLINE void store_fp16(char* to, Floats value) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE uint32_t lanes_above(Floats a, Floats b) { return _mm256_movemask_ps((Floats)(a > b)); }

#include "stats_kernels.h"
#include "step_kernels.h"
#include "pair_kernels.h"
#include "gradient_kernels.h"

}  // namespace
STEPDIV_END_TARGET

const BlockKernels kAvx2 = STEPDIV_BLOCK_KERNELS("avx2");

}  // namespace stepdiv
#endif
