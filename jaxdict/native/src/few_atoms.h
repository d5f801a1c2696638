// The lasso over a few independent atoms, such as the stains of a slide. It tries every pattern of signs, for a vector
// of signals at a time, and keeps the one that meets the optimality conditions.
#pragma once

#include "simd.h"

JAXDICT_BEGIN_TARGET

template <class T, bool Positive, int Atoms>
class FewAtoms {
 public:
  explicit FewAtoms(const LassoTask<T>& task) : task_(task), atoms_(Atoms * task.features) {}

  // Solves from `item` on, and returns the first item whose atoms are too near dependent for this method.
  Index operator()(Index item, Index end) {
    while (item < end && prepare(item)) {
      Index count = 1;
      while (count < kSignals && item + count < end && is_prepared(item + count)) ++count;
      correlate(item, count);
      for (Index first = 0; first < count; first += kLanes<double>) choose(first);
      write(item, count);
      item += count;
    }
    return item;
  }

 private:
  using Lanes = Vector<double>;
  using Matrix = double[Atoms][Atoms];
  static constexpr Index kSignals = 64;
  static constexpr double kMinPivot = 1e-4;  // Of an atom's squared distance from the span of the others.

  // With `q` the correlations less the signed penalties, `map` times `q` gives the value of each atom that has a sign,
  // and the residual's correlation with each other one.
  struct Pattern {
    double signs[Atoms];
    Matrix map;
  };

  bool is_prepared(Index item) const { return task_.unit[item] == source_ && *task_.l2[item] == l2_; }

  bool prepare(Index item) {
    if (is_prepared(item)) return independent_;
    source_ = task_.unit[item];
    l2_ = *task_.l2[item];
    const Index features = task_.features;
    std::copy_n(source_, Atoms * features, atoms_.data());
    Matrix gram;
    for (int i = 0; i < Atoms; ++i) {
      inverse_norms_[i] = task_.inverse_norms[item][i];
      for (int j = 0; j < Atoms; ++j) gram[i][j] = dot(&atoms_[i * features], &atoms_[j * features], features);
      gram[i][i] += l2_ * inverse_norms_[i] * inverse_norms_[i];
    }
    // Each pattern adds one atom to an earlier one, so a code comes before all those that extend it.
    patterns_.assign(1, Pattern{});
    for (int i = 0; i < Atoms; ++i) patterns_[0].map[i][i] = 1;
    for (int atom = 0; atom < Atoms; ++atom) {
      for (std::size_t earlier = 0, count = patterns_.size(); earlier < count; ++earlier) {
        Pattern pattern = patterns_[earlier];
        if (!pivot(pattern.map, gram[atom], atom)) return independent_ = false;
        for (pattern.signs[atom] = 1; pattern.signs[atom] >= (Positive ? 1 : -1); pattern.signs[atom] -= 2) {
          patterns_.push_back(pattern);
        }
      }
    }
    return independent_ = true;
  }

  // A step of Gauss-Jordan elimination, which brings `atom` into the support.
  static bool pivot(Matrix& map, const double* gram_row, int atom) {
    double column[Atoms] = {};
    for (int i = 0; i < Atoms; ++i) {
      for (int j = 0; j < Atoms; ++j) column[i] += map[i][j] * gram_row[j];
    }
    for (int j = 0; j < Atoms; ++j) {
      const double entry = map[atom][j] / column[atom];
      for (int i = 0; i < Atoms; ++i) map[i][j] = i == atom ? entry : map[i][j] - column[i] * entry;
    }
    return column[atom] > kMinPivot && std::isfinite(column[atom]);
  }

  // The lanes past `count` repeat the last signal.
  void correlate(Index item, Index count) {
    const Index features = task_.features;
    const T* signals[kSignals];
    for (Index s = 0; s < kSignals; ++s) {
      signals[s] = task_.signals[item + std::min(s, count - 1)];
      const T* l1 = task_.l1[item + std::min(s, count - 1)];
      for (int k = 0; k < Atoms; ++k) penalties_[k][s] = l1[task_.weighted ? k : 0];
    }
    for (Index first = 0; first < count; first += kLanes<double>) {
      Lanes sums[Atoms] = {};
      for (Index f = 0; f < features; ++f) {
        Lanes entries{};
        for (Index lane = 0; lane < kLanes<double>; ++lane) entries[lane] = signals[first + lane][f];
        for (int k = 0; k < Atoms; ++k) sums[k] += atoms_[k * features + f] * entries;
      }
      for (int k = 0; k < Atoms; ++k) store(values_[k] + first, sums[k]);
    }
  }

  // Replaces a vector of signals' correlations by their codes, which are NaN if those are not finite.
  void choose(Index first) {
    const Lanes zero{}, huge = zero + std::numeric_limits<double>::max() * kMinPivot * kMinPivot;
    Lanes correlations[Atoms], penalties[Atoms], best[Atoms] = {}, noise{}, not_finite{}, least_violation = huge;
    for (int k = 0; k < Atoms; ++k) {
      correlations[k] = load(values_[k] + first);
      penalties[k] = -larger(-load(penalties_[k] + first) * inverse_norms_[k], -huge);
      noise = larger(noise, magnitude(correlations[k]) * (2.0 * kEpsilon<T>));
      not_finite += 0.0 * correlations[k];
    }
    for (const Pattern& pattern : patterns_) {
      Lanes right[Atoms], values[Atoms], violation{};
      for (int k = 0; k < Atoms; ++k) right[k] = correlations[k] - pattern.signs[k] * penalties[k];
      for (int k = 0; k < Atoms; ++k) {
        Lanes entry = pattern.map[k][0] * right[0];
        for (int j = 1; j < Atoms; ++j) entry += pattern.map[k][j] * right[j];
        if (pattern.signs[k] == 0) {  // An excess within rounding is none, so the sparser code wins a tie.
          values[k] = zero;
          violation = larger(violation, (Positive ? entry : magnitude(entry)) - penalties[k] - noise);
        } else {
          values[k] = pattern.signs[k] * entry > 0 ? entry : zero;
          violation = larger(violation, -pattern.signs[k] * entry);
        }
      }
      const auto better = violation < least_violation;
      least_violation = better ? violation : least_violation;
      for (int k = 0; k < Atoms; ++k) best[k] = better ? values[k] : best[k];
    }
    for (int k = 0; k < Atoms; ++k) store(values_[k] + first, best[k] * inverse_norms_[k] + not_finite);
  }

  void write(Index item, Index count) const {
    T* values = task_.values[item];
    std::int32_t* status = task_.status[item];
    for (Index s = 0; s < count; ++s) {
      bool finite = true;
      for (int k = 0; k < Atoms; ++k) finite &= std::isfinite(values[s * Atoms + k] = T(values_[k][s]));
      status[s] = finite ? kOk : kNonFinite;
    }
  }

  const LassoTask<T>& task_;
  const T* source_ = nullptr;  // The dictionary that the patterns are for.
  T l2_ = 0;
  bool independent_ = false;
  std::vector<double> atoms_;
  double inverse_norms_[Atoms] = {};
  std::vector<Pattern> patterns_;
  double values_[Atoms][kSignals], penalties_[Atoms][kSignals];
};

JAXDICT_END_TARGET
