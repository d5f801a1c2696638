// A QR factorisation in double precision, updated as atoms come and go.
#pragma once

#include "simd.h"

JAXDICT_BEGIN_TARGET

using Doubles = std::vector<double>;

inline double dot(const Doubles& a, const Doubles& b) { return dot(a.data(), b.data(), std::min(a.size(), b.size())); }
inline double norm(const Doubles& vector) { return std::sqrt(dot(vector, vector)); }
inline void add_scaled(Doubles& to, double factor, const Doubles& from) {
  add_scaled(to.data(), factor, from.data(), std::min(to.size(), from.size()));
}

// Atom `k` is the sum over i <= k of `columns_[k][i]` times `basis_[i]`. Vectors may differ in
// length; a short one is zero past its end.
class QR {
 public:
  void clear() { size_ = 0; }
  const Doubles& direction(Index i) const { return basis_[i]; }

  // Takes the part in the span out of `vector`. The second pass takes out the first's rounding.
  void split(Doubles& vector, Doubles& coordinates) const {
    coordinates.assign(size_, 0);
    for (int pass = 0; pass < 2; ++pass) {
      for (Index i = 0; i < size_; ++i) {
        const double overlap = dot(vector, basis_[i]);
        coordinates[i] += overlap;
        add_scaled(vector, -overlap, basis_[i]);
      }
    }
  }

  void add_combination(Doubles& to, const Doubles& coordinates) const {
    for (Index i = 0; i < size_; ++i) add_scaled(to, coordinates[i], basis_[i]);
  }

  // From a vector's coordinates to its coefficients over the atoms.
  void to_coefficients(Doubles& values) const {
    for (Index k = size_; k-- > 0;) add_scaled(values.data(), -(values[k] /= columns_[k][k]), columns_[k].data(), k);
  }

  // From a vector's correlations with the atoms to its coordinates.
  void to_coordinates(Doubles& values) const {
    for (Index k = 0; k < size_; ++k)
      values[k] = (values[k] - dot(values.data(), columns_[k].data(), k)) / columns_[k][k];
  }

  // Adds the atom that `split` left as `rest` and `coordinates`.
  void add(const Doubles& rest, const Doubles& coordinates) {
    if (Index(basis_.size()) == size_) basis_.emplace_back(), columns_.emplace_back();
    const double distance = norm(rest);
    basis_[size_] = rest;
    for (double& entry : basis_[size_]) entry /= distance;
    columns_[size_] = coordinates;
    columns_[size_++].push_back(distance);
  }

  // Givens rotations make the remaining columns triangular again.
  void remove(Index position) {
    std::rotate(columns_.begin() + position, columns_.begin() + position + 1, columns_.begin() + size_);
    --size_;
    for (Index i = position; i < size_; ++i) {
      const double length = std::hypot(columns_[i][i], columns_[i][i + 1]);
      const double cosine = columns_[i][i] / length, sine = columns_[i][i + 1] / length;
      for (Index k = i; k < size_; ++k) rotate(columns_[k][i], columns_[k][i + 1], cosine, sine);
      columns_[i].pop_back();
      Doubles &upper = basis_[i], &lower = basis_[i + 1];
      const std::size_t width = std::max(upper.size(), lower.size());
      upper.resize(width), lower.resize(width);
      for (std::size_t f = 0; f < width; ++f) rotate(upper[f], lower[f], cosine, sine);
    }
  }

  // Forgets a feature on which every atom is zero.
  void erase_feature(std::size_t feature) {
    for (Index i = 0; i < size_; ++i) {
      if (feature < basis_[i].size()) basis_[i].erase(basis_[i].begin() + feature);
    }
  }

 private:
  static void rotate(double& a, double& b, double cosine, double sine) {
    const double rotated = cosine * a + sine * b;
    b = cosine * b - sine * a;
    a = rotated;
  }

  std::vector<Doubles> basis_, columns_;
  Index size_ = 0;
};

JAXDICT_END_TARGET
