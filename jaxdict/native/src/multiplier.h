// Basis pursuit and simplex coding are lassos whose penalty is the Lagrange multiplier of their constraint.
// While the support stays the same, the code is linear in it, so a Newton step lands on it exactly.
// coders/lasso/multiplier.py does the same in pure JAX.
#pragma once

#include "rounding.h"
#include "signals.h"

JAXDICT_BEGIN_TARGET

// One signal's lasso: the l1 penalty on the caller's coefficient `k` is `multiplier * weights[k]`.
template <class T>
struct LassoProblem {
  LassoForm form;
  double multiplier;
  const T* weights;  // Null if all are 1.
  double l2, tolerance;
  double max_residual;  // Of basis pursuit.
};

// A lasso's solution over unit atoms, and how fast its values fall as the multiplier rises.
template <class T>
struct PathPoint {
  const Signal<T>& signal;
  const Index* atoms;
  T* values;
  const T* direction;
  Index size;

  // The l1 norm of the caller's code, but for `signal.scale`; or with `direction`, its rate of fall.
  double l1_norm(const T* entries) const {
    double total = 0;
    for (Index i = 0; i < size; ++i)
      total += double(entries[i]) * signal.inverse_norm(atoms[i]) * (values[i] < 0 ? -1 : 1);
    return total;
  }

  double residual_norm(const T* entries) const {
    const T* residual = signal.residual(atoms, entries, size);
    return std::sqrt(double(dot(residual, residual, signal.features)));
  }
};

// Data are of type T. The points that it is shown may be wider.
template <class T>
class MultiplierSearch {
 public:
  enum Outcome { kFound, kMoved, kFailed };

  // Sets the first multiplier.
  void start(const Signal<T>& signal, LassoProblem<T>& problem, bool positive) {
    problem_ = &problem;
    norm_ = std::sqrt(double(signal.energy));
    max_multiplier_ = kInfinity;
    if (problem.form == kSimplex) problem.multiplier = 0;
    if (problem.form == kBasisPursuit) {
      T largest = 0, heaviest = 0;
      for (Index k = 0; k < signal.atoms; ++k) {
        const T weight = signal.inverse_norm(k), correlation = signal.correlations[k];
        largest = std::max(largest, weight > 0 ? (positive ? correlation : std::abs(correlation)) / weight : 0);
        heaviest = std::max(heaviest, weight);
      }
      max_multiplier_ = largest;  // From here up, the code is zero.
      multiplier_scale_ = norm_ / heaviest;
      const double bound = problem.max_residual;
      problem.multiplier = max_multiplier_ * (bound >= norm_ ? 2 : std::max(bound / norm_, kMinStepRatio));
    }
    restart(std::sqrt(kEpsilon<T>));
  }

  // Forgets what a less accurate solver has said. The next one can resolve penalties down to `least` times the signal.
  void restart(double least) {
    min_multiplier_ = least * multiplier_scale_;
    lower_ = problem_->form == kSimplex ? -kInfinity : 0;
    upper_ = max_multiplier_;
    rounds_ = 0;
  }

  // Moves the multiplier, unless the constraint is met.
  template <class Wide>
  Outcome advance(const PathPoint<Wide>& point) {
    if (++rounds_ > kMaxRounds) return kFailed;
    return problem_->form == kSimplex ? toward_unit_sum(point) : toward_residual(point);
  }

  // Takes the last step, which changes no support.
  template <class Wide>
  void finish(const PathPoint<Wide>& point, bool found) {
    if (problem_->form == kSimplex) {
      const double sum = point.l1_norm(point.values) * point.signal.scale;
      for (Index i = 0; sum > 0 && i < point.size; ++i) point.values[i] /= sum;
    } else if (found && is_exact(point)) {
      const double negligible = kNegligible * rounding(point);
      for (Index i = 0; i < point.size; ++i) {
        const double value = point.values[i] + problem_->multiplier * point.direction[i];
        point.values[i] = value * std::copysign(1.0, point.values[i]) > negligible ? Wide(value) : 0;
      }
    }
  }

 private:
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  static constexpr double kMinStepRatio = 0.25;  // Longer steps add atoms that must then be dropped.
  static constexpr double kNegligible = 4;  // A value that ends within this many roundings of 0 has vanished.
  static constexpr int kMaxRounds = 200;

  template <class Wide>
  double rounding(const PathPoint<Wide>& point) const {
    double length = 0;
    for (Index i = 0; i < point.size; ++i) length += std::abs(point.values[i]);
    return rounding_error<T>(norm_, length);
  }

  template <class Wide>
  bool is_exact(const PathPoint<Wide>& point) const {
    return problem_->max_residual <= 2 * rounding(point);
  }

  // The sum falls as the multiplier rises.
  template <class Wide>
  Outcome toward_unit_sum(const PathPoint<Wide>& point) {
    const Signal<Wide>& signal = point.signal;
    const double excess = point.l1_norm(point.values) - 1 / double(signal.scale), multiplier = problem_->multiplier;
    if (std::abs(excess) * signal.scale <= 8 * kEpsilon<T>) return kFound;
    (excess > 0 ? lower_ : upper_) = multiplier;
    double next = multiplier + excess / point.l1_norm(point.direction);
    if (point.size == 0) {  // Goes to where the first atom alone would sum to 1.
      next = -kInfinity;
      Scratch<Wide> correlations(signal.width);
      signal.correlate(signal.entries, correlations);
      for (Index k = 0; k < signal.atoms; ++k) {
        const double weight = signal.inverse_norm(k);
        next = std::max(next, (correlations[k] - 1 / (weight * signal.scale)) / weight);
      }
    } else {  // A signal far from the atoms leaves fewer digits for the sum.
      const double change_in_fit = std::abs(excess) / std::sqrt(point.l1_norm(point.direction));
      const double allowed = 64 * kEpsilon<T> * norm_ / signal.entries[signal.features - 1];
      if (change_in_fit <= kEpsilon<Wide> * norm_ && std::abs(excess) * signal.scale <= allowed) return kFound;
    }
    return move_to(next > lower_ && next < upper_ ? next : (lower_ + upper_) / 2);
  }

  // On one support, the squared residual is that of least squares plus `slope` times the squared multiplier.
  template <class Wide>
  Outcome toward_residual(const PathPoint<Wide>& point) {
    const double multiplier = problem_->multiplier, slack = rounding(point), bound = problem_->max_residual;
    if (point.size == 0 && norm_ <= bound) return kFound;
    double next = 0, least = multiplier * kMinStepRatio;
    if (is_exact(point)) {
      if (ends_in_exact_fit(point, slack)) return kFound;
      upper_ = multiplier;
    } else {
      // A computed residual right at the bound may truly be over it, so all that is accepted lies inside.
      const double residual = point.residual_norm(point.values), aim = bound - 1.5 * slack;
      if (std::abs(residual - aim) <= slack) return kFound;
      (residual > aim ? upper_ : lower_) = multiplier;
      const double slope = point.l1_norm(point.direction);
      next = std::sqrt(std::max(multiplier * multiplier + (aim * aim - residual * residual) / slope, 0.0));
      if (next == 0) least = multiplier * std::clamp(std::pow(aim / residual, 2), kMinStepRatio, 0.7);
    }
    if (!(upper_ > min_multiplier_)) return kFailed;  // No code fits that well, that this solver can find.
    next = std::max(next, least);
    return move_to(next > lower_ && next < upper_ ? next : (lower_ + upper_) / 2);
  }

  // Whether the values keep their signs all the way to a multiplier of 0, and there leave no residual.
  template <class Wide>
  bool ends_in_exact_fit(const PathPoint<Wide>& point, double slack) const {
    Scratch<Wide> ends(point.size);
    for (Index i = 0; i < point.size; ++i) {
      ends[i] = Wide(point.values[i] + problem_->multiplier * point.direction[i]);
      if (!(ends[i] * std::copysign(1.0, point.values[i]) >= -kNegligible * slack)) return false;
    }
    return point.residual_norm(ends) <= 2 * slack;
  }

  Outcome move_to(double multiplier) {
    if (!std::isfinite(multiplier) || multiplier == problem_->multiplier) return kFailed;
    problem_->multiplier = multiplier;
    return kMoved;
  }

  LassoProblem<T>* problem_ = nullptr;
  double norm_ = 0, min_multiplier_ = 0, max_multiplier_ = 0;
  double multiplier_scale_ = 0;   // Where the highest penalty is the signal's norm.
  double lower_ = 0, upper_ = 0;  // The multiplier lies between these.
  int rounds_ = 0;
};

JAXDICT_END_TARGET
