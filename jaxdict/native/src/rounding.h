// How much of a residual is rounding error, for data of type T. As in coders/least_squares/rounding.py.
#pragma once

#include "simd.h"

JAXDICT_BEGIN_TARGET

constexpr int kMaxGrowth = 128;

template <class T>
inline T rounding_error(T signal_norm, T code_length) {
  return 2 * kEpsilon<T> * std::min(signal_norm + code_length, kMaxGrowth * signal_norm);
}

template <class T>
inline T correlation_error(T signal_norm, T code_length) {
  return 2 * kEpsilon<T> * (signal_norm + code_length);
}

JAXDICT_END_TARGET
