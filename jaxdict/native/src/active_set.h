// The lasso by an active set: add the atom that most violates the optimality conditions, then walk
// to the minimum over the support, dropping atoms whose coefficients reach zero. Every round lowers
// the objective, so ties and duplicate atoms need no special care.
#pragma once

#include "multiplier.h"
#include "support.h"

JAXDICT_BEGIN_TARGET

template <class T, bool Positive>
struct LassoRanking {
  const T* thresholds;
  BestScore<T> best;

  void offer(Index k, Vector<T> correlations, Vector<T>) {
    best.offer((Positive ? correlations : magnitude(correlations)) - load(thresholds + k));
  }
};

template <class T, bool Positive>
class ActiveSet {
 public:
  ActiveSet(Index atoms, Index width)
      : support_(atoms, width), penalties_(width), thresholds_(width), initial_(width), row_(width), signs_(atoms),
        values_(atoms), fitted_(atoms), direction_(atoms) {}

  // The data may have a lower precision than T.
  template <class Data>
  void start(const Signal<T>& signal, const LassoProblem<Data>& problem) {
    signal_ = &signal;
    support_.start(signal);
    data_epsilon_ = kEpsilon<Data>;
    l2_ = problem.l2;
    tolerance_ = problem.tolerance;
    is_simplex_ = problem.form == kSimplex;
    steps_ = checks_ = 0;
    verdict_ = kOpen;
    std::copy_n(signal.correlations, signal.width, initial_.data());
    set_penalties(problem);
    next_ = worst_violator();
  }

  // Puts an atom of an earlier code in the support, unless it is in the span. Call `end_seeding` after the last.
  void seed(Index atom, T value) {
    if (!(Positive ? value > 0 : value != 0) || !std::isfinite(value + penalties_[atom])) return;
    const T pivot = support_.pivot(atom, 1 + ridge(atom));
    if (support_.independent(pivot, fitted_)) next_ = add(atom, value > 0 ? 1 : -1, value, pivot);
  }

  void end_seeding() {
    if (walk_to_minimum()) next_ = worst_violator();
  }

  template <class Data>
  void set_penalties(const LassoProblem<Data>& problem) {
    const Signal<T>& signal = *signal_;
    const T largest = std::numeric_limits<T>::max(), multiplier = T(std::min<double>(problem.multiplier, largest));
    const Data* weights = problem.weights;
    T* penalties = penalties_;
    for (Index k = 0, width = signal.width; k < width; ++k) penalties[k] = multiplier * signal.inverse_norm(k);
    for (Index k = 0, atoms = signal.atoms; weights && k < atoms; ++k)
      penalties[k] = std::min(multiplier * T(weights[k]), largest) * signal.inverse_norm(k);
    std::copy_n(penalties, signal.width, thresholds_.data());
    for (Index i = 0; i < size(); ++i) thresholds_[atoms()[i]] = largest;
    steps_ = 0;
  }

  // Goes to the minimum over the support, after the correlations or the penalties have changed.
  void resume() {
    for (Index i = 0; i < size(); ++i) support_.lower(i, violation(atoms()[i], signs_[i]));
    walk_to_minimum();
    next_ = worst_violator();
  }

  // Adds the worst violator. Returns false if there is none beyond rounding.
  bool step() {
    if (has_stalled() || (data_epsilon_ > kEpsilon<T> && fits_to_rounding())) return false;
    ++steps_;
    const Index atom = next_;
    if (atom < 0) return false;
    const T sign = Positive || signal_->correlations[atom] > 0 ? 1 : -1, excess = sign * violation(atom, sign);
    if (!above_noise(4 * excess, signal_->energy)) return false;
    T pivot = support_.pivot(atom, 1 + ridge(atom)), value = 0;
    // For a near duplicate, the first atom to leave may not be its twin, so more leave until it fits.
    while (!support_.independent(pivot, fitted_) && exchange(sign, excess / std::max(pivot, T(0)), value)) {
      pivot = support_.pivot(atom, 1 + ridge(atom));
    }
    if (!(pivot > kEpsilon<T>) || size() == signal_->atoms) return false;
    const Index best = add(atom, sign, value, pivot);
    next_ = walk_to_minimum() ? worst_violator() : best;
    return next_ != atom;  // Rounding can turn an atom straight out again.
  }

  // Checks the code once `step` is done. Returns true if more steps may yet make it optimal.
  bool check() {
    refresh_correlations();  // Rounding builds up in the running ones.
    verdict_ = judge();
    if (verdict_ != kOpen || ++checks_ == 4 || has_stalled()) return false;
    resume();
    return true;
  }

  bool optimal() const { return verdict_ == kOptimal; }
  Index size() const { return support_.size(); }
  Index* atoms() const { return support_.atoms(); }
  T* values() const { return values_; }

  // How fast each value falls as the multiplier of an unweighted penalty rises.
  const T* direction() {
    for (Index i = 0; i < size(); ++i) direction_[i] = signs_[i] * signal_->inverse_norm(atoms()[i]);
    support_.solve(direction_);
    return direction_;
  }

 private:
  using Ranking = LassoRanking<T, Positive>;
  enum Verdict { kOpen, kOptimal, kNeedsMorePrecision };
  static constexpr T kMaxCondition = 32;  // How far the support may magnify the correlations' rounding error.

  // The l2 penalty on a unit atom's coefficient. It acts as an addition to the Gram matrix's diagonal.
  T ridge(Index atom) const { return l2_ * signal_->inverse_norm(atom) * signal_->inverse_norm(atom); }
  T violation(Index atom, T sign) const { return signal_->correlations[atom] - sign * penalties_[atom]; }
  T dual_norm(T correlation) const { return Positive ? correlation : std::abs(correlation); }

  // A search that takes this long is only moving through rounding errors.
  bool has_stalled() const { return steps_ >= 16 * (size() + 4); }

  Index worst_violator() {
    const T* correlations = signal_->correlations;
    Ranking ranking{thresholds_, {}};
    for (Index k = 0, width = signal_->width; k < width; k += kLanes<T>)
      ranking.offer(k, load(correlations + k), Vector<T>{});
    return ranking.best.position(signal_->atoms);
  }

  // Returns the worst violator that would be left.
  Index add(Index atom, T sign, T value, T pivot) {
    const T* row = signal_->gram_row(atom);
    if (l2_ > 0) {
      std::copy_n(row, signal_->width, row_.data());
      row_[atom] = 1 + ridge(atom);
      row = row_;
    }
    signs_[size()] = sign;
    values_[size()] = value;
    thresholds_[atom] = std::numeric_limits<T>::max();  // Keeps it out of the ranking.
    Ranking ranking{thresholds_, {}};
    support_.add(atom, row, pivot, violation(atom, sign), ranking);
    return ranking.best.position(signal_->atoms);
  }

  // An atom in the span can take over from its combination, in `fitted_`, at no cost to the fit.
  // Lets it, up to `limit`, until some atom is no longer needed, and drops that one.
  bool exchange(T sign, T limit, T& value) {
    Index blocking = -1;
    for (Index i = 0; i < size(); ++i) {
      const T rate = sign * signs_[i] * fitted_[i];
      if (rate > 0 && std::abs(values_[i]) < limit * rate) limit = std::abs(values_[i]) / rate, blocking = i;
    }
    if (blocking < 0) return false;
    value += sign * limit;
    for (Index i = 0; i < size(); ++i) values_[i] -= sign * limit * fitted_[i];
    drop(blocking);
    return true;
  }

  // Returns whether any atom was dropped.
  bool walk_to_minimum() {
    for (bool dropped = false;; dropped = true) {
      const Index blocking = support_.walk(values_, signs_, fitted_);
      if (blocking < 0) return dropped;
      drop(blocking);
    }
  }

  void drop(Index position) {
    const Index atom = atoms()[position];
    thresholds_[atom] = penalties_[atom];
    std::copy(values_ + position + 1, values_ + size(), values_ + position);
    std::copy(signs_ + position + 1, signs_ + size(), signs_ + position);
    support_.remove(position);
  }

  void refresh_correlations() {
    const Signal<T>& signal = *signal_;
    if (signal.gram) {
      std::copy_n(initial_.data(), signal.width, signal.correlations);
      // `add` has read each of these rows, so they are filled in.
      subtract_rows(signal.correlations, values(), signal.gram, size(), signal.width, atoms());
    } else {
      signal.correlate(signal.residual(atoms(), values_, size()), signal.correlations);
    }
    for (Index i = 0; i < size(); ++i) signal.correlations[atoms()[i]] -= ridge(atoms()[i]) * values_[i];
  }

  struct Totals {
    T l1_norm = 0, penalty = 0, alignment = 0;  // Σ |v|, Σ |l1 v|, and Σ v times its correlation.
    T squared_residual = 0;                     // With the l2 penalty.
  };

  Totals totals() const {
    Totals sums;
    T explained = 0;
    for (Index i = 0; i < size(); ++i) {
      const Index atom = atoms()[i];
      sums.l1_norm += std::abs(values_[i]);
      sums.penalty += std::abs(penalties_[atom] * values_[i]);
      sums.alignment += values_[i] * signal_->correlations[atom];
      explained += values_[i] * (initial_[atom] + signal_->correlations[atom]);
    }
    sums.squared_residual = std::max(signal_->energy - explained, T(0));
    return sums;
  }

  // Whether all that is left to fit is the rounding error of data narrower than T.
  bool fits_to_rounding() const {
    const T rounding = 4 * data_epsilon_;
    return totals().squared_residual <= rounding * rounding * signal_->energy;
  }

  // As `certify` in coders/lasso/duality.py.
  Verdict judge() const {
    const Totals sums = totals();
    const T norm = std::sqrt(signal_->energy), noise = correlation_error(norm, sums.l1_norm);
    if (data_epsilon_ > kEpsilon<T>) {
      if (!(sums.l1_norm <= kMaxGrowth * norm)) return kNeedsMorePrecision;
      const T negligible = 16 * data_epsilon_ * data_epsilon_ * signal_->energy;
      if (fits_to_rounding()) return sums.penalty <= negligible || is_simplex_ ? kOptimal : kNeedsMorePrecision;
    }
    // A penalty under this is lost in the rounding of the gap.
    const T weak = is_simplex_ ? std::numeric_limits<T>::infinity() : noise / std::sqrt(kEpsilon<T>);
    return least_penalty() >= weak ? judge_gap(sums, noise) : judge_conditions(sums, noise, weak);
  }

  Verdict judge_gap(const Totals& sums, T noise) const {
    const T *correlations = signal_->correlations, *penalties = penalties_;
    T* shrinkages = row_;
    for (Index k = 0, width = signal_->width; k < width; ++k) {
      const T size = dual_norm(correlations[k]) - noise, excess = std::max(size - penalties[k], T(0));
      shrinkages[k] = excess / (std::abs(size) + std::numeric_limits<T>::min());
    }
    Vector<T> largest{};
    for (Index k = 0; k < signal_->width; k += kLanes<T>) largest = larger(largest, load(shrinkages + k));
    const T shrinkage = reduce<Largest>(largest);
    const T gap = shrinkage * shrinkage * sums.squared_residual / 2 + sums.penalty - (1 - shrinkage) * sums.alignment;
    return gap <= tolerance_ * (sums.squared_residual / 2 + sums.penalty) + noise * sums.l1_norm ? kOptimal : kOpen;
  }

  // The support has to be well conditioned, and the weakly penalised atoms outside it have to meet their
  // optimality conditions with room to spare.
  Verdict judge_conditions(const Totals& sums, T noise, T weak) const {
    const T condition = support_.condition(fitted_), error = noise * condition;
    const bool accurate = error * error <= tolerance_ * sums.squared_residual ||
                          error <= kMaxGrowth * data_epsilon_ * std::sqrt(signal_->energy);
    if (!(accurate && condition * condition * kEpsilon<T> <= kMaxCondition * kMaxCondition * kEpsilon<float>))
      return kNeedsMorePrecision;
    Index violators = 0, undecided = 0;
    for (Index i = 0; i < size(); ++i) violators += !(std::abs(violation(atoms()[i], signs_[i])) <= noise);
    for (Index k = 0; k < signal_->atoms; ++k) {
      const T excess = dual_norm(signal_->correlations[k]) - thresholds_[k];
      violators += excess > noise;
      undecided += (excess > -error) & (penalties_[k] < weak) & (signal_->inverse_norm(k) > 0);
    }
    return violators > 0 ? kOpen : undecided > 0 ? kNeedsMorePrecision : kOptimal;
  }

  // Over the atoms that the signal can see.
  T least_penalty() const {
    const Vector<T> none = Vector<T>{} - std::numeric_limits<T>::max();
    Vector<T> negated = none;
    for (Index k = 0; k < signal_->width; k += kLanes<T>) {
      Vector<T> inverse_norms = load(signal_->inverse_norms + k);
      if (signal_->mask_factors) inverse_norms *= load(signal_->mask_factors + k);
      negated = larger(negated, inverse_norms > 0 ? -load(penalties_ + k) : none);
    }
    return -reduce<Largest>(negated);
  }

  Support<T> support_;
  Scratch<T> penalties_, thresholds_;  // On each unit atom's coefficient; the same, but out of reach in the support.
  Scratch<T> initial_;                 // The signal's own correlations.
  Scratch<T> row_, signs_, values_, fitted_, direction_;
  const Signal<T>* signal_ = nullptr;
  T l2_ = 0, tolerance_ = 0, data_epsilon_ = 0;
  bool is_simplex_ = false;  // Its multiplier may be negative, and then the lasso's gap means nothing.
  Index next_ = -1, steps_ = 0, checks_ = 0;
  Verdict verdict_ = kOpen;
};

JAXDICT_END_TARGET
