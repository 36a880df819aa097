// Sixteen lanes: AVX-512 F and DQ.
#ifdef __x86_64__
#ifndef __clang__  // GCC 12 warns of its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include "prelude.h"

namespace stepdiv {
STEPDIV_BEGIN_TARGET("avx512f,avx512dq,fma")
namespace {

#define STEPDIV_AVX512
constexpr int kLanes = 16;
#include "vector_types.h"

INLINE __m256i load_halves(const char* from) { return _mm256_loadu_si256((const __m256i*)from); }
INLINE Floats load_bf16(const char* from) {
  return (Floats)((Bits)_mm512_cvtepu16_epi32(load_halves(from)) << 16);
}
INLINE Floats load_fp16(const char* from) { return _mm512_cvtph_ps(load_halves(from)); }
INLINE void store_fp16(char* to, Floats value) {
  _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE uint32_t lanes_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

#include "stats_kernels.h"
#include "step_kernels.h"
#include "pair_kernels.h"
#include "gradient_kernels.h"

}  // namespace
STEPDIV_END_TARGET

const BlockKernels kAvx512 = STEPDIV_BLOCK_KERNELS("avx512");

}  // namespace stepdiv
#endif
