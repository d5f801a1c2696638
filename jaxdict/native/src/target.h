// Compiles the code between JAXDICT_BEGIN_TARGET and JAXDICT_END_TARGET for the instruction set that the build names.
//
// A compiler flag would reach the standard library's templates too, and the linker might then keep an AVX-512 copy of
// one for all the units. So the standard headers come first, and a pragma sets the instructions for our code alone.
#pragma once

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <limits>
#include <new>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "kernels.h"

#if defined(JAXDICT_AVX512)
#define JAXDICT_TARGET avx512
#define JAXDICT_FEATURES "avx2,fma,avx512f,avx512vl,avx512dq,avx512bw"
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(JAXDICT_AVX2)
#define JAXDICT_TARGET avx2
#define JAXDICT_FEATURES "avx2,fma"
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)  // NEON.
#define JAXDICT_TARGET baseline
constexpr int kVectorBytes = 16, kRegisters = 32;
#else  // SSE2, on x86-64.
#define JAXDICT_TARGET baseline
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

#define JAXDICT_PRAGMA(text) _Pragma(#text)
#if !defined(JAXDICT_FEATURES)
#define JAXDICT_PUSH(features)
#define JAXDICT_POP
#elif defined(__clang__)
#define JAXDICT_PUSH(features) \
  JAXDICT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define JAXDICT_POP JAXDICT_PRAGMA(clang attribute pop)
#else
#define JAXDICT_PUSH(features) JAXDICT_PRAGMA(GCC push_options) JAXDICT_PRAGMA(GCC target(features))
#define JAXDICT_POP JAXDICT_PRAGMA(GCC pop_options)
#endif

#define JAXDICT_BEGIN_TARGET JAXDICT_PUSH(JAXDICT_FEATURES) namespace jaxdict::JAXDICT_TARGET { namespace {
#define JAXDICT_END_TARGET } } JAXDICT_POP

// Makes a unit's `run(task, queue)` known to module.cc.
#define JAXDICT_DEFINE_KERNEL(Task)                                           \
  namespace jaxdict::JAXDICT_TARGET {                                         \
  void work_on(const Task<float>& task, Queue& queue) { run(task, queue); }   \
  void work_on(const Task<double>& task, Queue& queue) { run(task, queue); }  \
  }
