// The non-zeros of a convolutional code.
#pragma once

#include "boxes.h"

JAXDICT_BEGIN_TARGET

template <class T>
struct Coefficient {
  Point position;
  Index atom;
  T value;

  // Its place in the dense code.
  Index index(const Point& positions) const { return atom * volume(positions) + dot(position, strides_of(positions)); }
};

template <class T>
void list_nonzeros(std::vector<Coefficient<T>>& terms, const T* values, const ConvShape& shape) {
  constexpr Index kSpan = 4 * kLanes<T>;
  const Point positions = shape.positions();
  const Index each = volume(positions), count = shape.atoms * each;
  terms.clear();
  for (Index first = 0; first < count; first += kSpan) {
    if (first + kSpan <= count) {
      Vector<T> sizes{};
      for (Index i = first; i < first + kSpan; i += kLanes<T>) sizes += magnitude(load(values + i));
      if (reduce<Sum>(sizes) == 0) continue;
    }
    for (Index i = first; i < std::min(first + kSpan, count); ++i) {
      if (values[i] == 0) continue;
      const Index row = i % each / positions[2];
      terms.push_back({{row / positions[1], row % positions[1], i % positions[2]}, i / each, values[i]});
    }
  }
}

JAXDICT_END_TARGET
