// What each instruction set's file starts with. Headers are included here, before the file turns
// its instructions on, so that no shared inline function is ever compiled with them.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <utility>

#include "blocks.h"

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define STEPDIV_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define STEPDIV_BEGIN_TARGET(features) \
  STEPDIV_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define STEPDIV_END_TARGET STEPDIV_PRAGMA(clang attribute pop)
#else
#define STEPDIV_BEGIN_TARGET(features) \
  STEPDIV_PRAGMA(GCC push_options) STEPDIV_PRAGMA(GCC target(features))
#define STEPDIV_END_TARGET STEPDIV_PRAGMA(GCC pop_options)
#endif

#define STEPDIV_BLOCK_KERNELS(name) \
  { name, stats, spread, above, accumulate, sum, log_share, widen, pair_stats, pair_distances, \
    kl_to_mixture, stats_gradient, kl_gradient, pair_terms, pair_gradient, narrow }
