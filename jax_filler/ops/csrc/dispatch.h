// Compiles the kernels once for each instruction set, and picks one when they run. So one binary
// serves every machine of its architecture.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#ifdef __x86_64__
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // A false alarm in GCC 12's own header.
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "problems.h"

#define JF_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define JF_BEGIN_TARGET(features) \
  JF_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JF_END_TARGET JF_PRAGMA(clang attribute pop)
#else
#define JF_BEGIN_TARGET(features) JF_PRAGMA(GCC push_options) JF_PRAGMA(GCC target(features))
#define JF_END_TARGET JF_PRAGMA(GCC pop_options)
#endif

namespace jax_filler {

namespace baseline {  // SSE2 or NEON
constexpr int kLanes = 4;
#include "kernels.h"
}  // namespace baseline

#ifdef __x86_64__
JF_BEGIN_TARGET("avx2,fma")
namespace avx2 {
constexpr int kLanes = 8;
#include "kernels.h"
}  // namespace avx2
JF_END_TARGET

JF_BEGIN_TARGET("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq")
namespace avx512 {
constexpr int kLanes = 16;
#include "kernels.h"
}  // namespace avx512
JF_END_TARGET
#endif

// Floats in this processor's widest vector.
inline int WidestLanes() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
    return wide ? 16 : 8;
  }
#endif
  return 4;
}

// Runs a range of the problem on vectors of at most `max_lanes` floats.
template <class Problem>
void Dispatch([[maybe_unused]] int max_lanes, const Problem& problem, int64_t begin, int64_t end) {
#ifdef __x86_64__
  const int lanes = std::min(max_lanes, WidestLanes());
  if (lanes >= 16) return avx512::Run(problem, begin, end);
  if (lanes >= 8) return avx2::Run(problem, begin, end);
#endif
  baseline::Run(problem, begin, end);
}

}  // namespace jax_filler
