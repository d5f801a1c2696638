// Points and boxes on the three sliding axes. A signal that has fewer has leading axes of size 1.
#pragma once

#include "../simd.h"

JAXDICT_BEGIN_TARGET

constexpr int kAxes = 3;

inline Index dot(const Point& a, const Point& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }
inline Index volume(const Point& size) { return size[0] * size[1] * size[2]; }
inline Point strides_of(const Point& size) { return {size[1] * size[2], size[2], 1}; }

template <class Function>
inline Point for_axes(Function entry) {
  return {entry(0), entry(1), entry(2)};
}

inline Point operator+(const Point& a, const Point& b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2]}; }
inline Point operator-(const Point& a, const Point& b) { return {a[0] - b[0], a[1] - b[1], a[2] - b[2]}; }

struct Box {
  Point low, high;  // `high` is just outside it.

  static Box around(const Point& point) { return {point, point + Point{1, 1, 1}}; }

  Point size() const { return high - low; }
  Box grown(const Point& before, const Point& after) const { return {low - before, high + after}; }

  Box within(const Box& other) const {
    return {for_axes([&](int axis) { return std::max(low[axis], other.low[axis]); }),
            for_axes([&](int axis) { return std::min(high[axis], other.high[axis]); })};
  }

  bool empty() const { return low[0] >= high[0] || low[1] >= high[1] || low[2] >= high[2]; }

  bool holds(const Point& point) const {
    return low[0] <= point[0] && point[0] < high[0] && low[1] <= point[1] && point[1] < high[1] && low[2] <= point[2] &&
           point[2] < high[2];
  }

  // Visits the start of each row along the last axis.
  template <class Function>
  void for_rows(Function visit) const {
    for (Index i = low[0]; i < high[0]; ++i) {
      for (Index j = low[1]; j < high[1]; ++j) visit(Point{i, j, low[2]});
    }
  }

  template <class Function>
  void for_points(Function visit) const {
    for_rows([&](Point point) {
      for (; point[2] < high[2]; ++point[2]) visit(point);
    });
  }
};

JAXDICT_END_TARGET
