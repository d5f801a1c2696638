// OMP and the lasso in double precision, on the atoms themselves, for the signals whose quick solution is in
// doubt. coders/least_squares/refinement.py describes the method. Thresholds follow T, the type of the data.
#pragma once

#include "multiplier.h"
#include "qr.h"

JAXDICT_BEGIN_TARGET

struct Rules {
  bool positive, order_recursive;
  Index max_atoms, max_steps;
  bool trusts_start = false;  // It is this solver's own, for another multiplier, so its size is no sign of trouble.
};

template <class T>
class Refinement {
 public:
  // Both leave the best code found in `atoms` and `values`, and return whether it is optimal.
  bool solve_omp(const Signal<T>& signal, double max_residual, double tolerance, Rules rules, Index* atoms, T* values,
                 Index& size) {
    lasso_ = false;
    problem_ = {kPenalised, 0, nullptr, 0, tolerance, max_residual};
    return solve(signal, rules, atoms, values, size = 0);
  }

  // Starts from the code that it is given.
  bool solve_lasso(const Signal<T>& signal, const LassoProblem<T>& problem, Rules rules, Index* atoms, T* values,
                   Index& size) {
    lasso_ = true;
    problem_ = problem;
    problem_.max_residual = 0;
    if (problem.form == kSimplex) problem_.tolerance = 0;  // Its multiplier is no penalty to measure against.
    return solve(signal, rules, atoms, values, size);
  }

  // As `ActiveSet::direction`, for the optimal code last found.
  void write_direction(T* direction) {
    change_.clear();
    for (const Member& member : support_) change_.push_back(member.sign * signal_->inverse_norm(member.atom));
    qr_.to_coordinates(change_);
    qr_.to_coefficients(change_);
    for (std::size_t i = 0; i < support_.size(); ++i) {
      if (is_written(support_[i])) *direction++ = T(change_[i]);
    }
  }

 private:
  [[gnu::noinline]] bool solve(const Signal<T>& signal, Rules rules, Index* atoms, T* values, Index& size) {
    signal_ = &signal;
    rules_ = rules;
    signal_norm_ = std::sqrt(double(signal.energy));
    start(atoms, values, size);
    double least = signal.energy / 2;
    size = 0;
    Outcome outcome = kMoved;
    for (Index step = 0, restarts = 0;
         outcome == kMoved && step <= std::min(rules.max_steps, 100 * Index(support_.size() + 1)); ++step) {
      const bool blocked = refit();
      if (const double now = objective(); now < least) least = now, write(atoms, values, size);
      if (kEps * code_norm() > signal_norm_ / 100) break;  // Rounding would ruin this code.
      if (!blocked) outcome = enter();
      if (outcome != kMoved && restarts < kMaxRestarts && drift() > 2 * rounding()) {
        dual_ = residual_;
        outcome = kMoved;
        ++restarts;
      }
    }
    if (outcome != kFinished || !polish()) return false;
    write(atoms, values, size);
    const bool reached = norm(residual_) <= problem_.max_residual, full = !lasso_ && size == rules.max_atoms;
    return reached || (problem_.max_residual == 0 && (full || problem_.form == kSimplex || !rounding_decides()));
  }

  enum Outcome { kMoved, kFinished, kStuck };
  struct Member {
    Index atom;
    double sign, value;
  };
  static constexpr double kEps = kEpsilon<T>, kInfinity = std::numeric_limits<double>::infinity();
  static constexpr int kMaxStart = 8, kMaxRestarts = 4;

  void start(const Index* atoms, const T* values, Index size) {
    support_.clear();
    qr_.clear();
    measured_ = 0;
    for (Index i = 0; i < size; ++i) {
      if (values[i] != 0 && project(atoms[i])) append({atoms[i], values[i] > 0 ? 1.0 : -1.0, values[i]});
    }
    const bool moderate = rules_.trusts_start || code_norm() < kMaxStart * signal_norm_;
    if (!(objective() < signal_->energy / 2 && moderate)) support_.clear(), qr_.clear();
    find_residual();
    dual_ = residual_;
  }

  // Moves to the minimum over the support. If a value reaches 0 first, drops its atom and returns true.
  bool refit() {
    qr_.split(dual_, coordinates_);
    if (norm(dual_) <= rounding()) dual_.assign(dual_.size(), 0);
    change_.clear();
    for (const Member& member : support_) change_.push_back(member.sign * l1(member.atom));
    qr_.to_coordinates(change_);
    for (std::size_t i = 0; i < change_.size(); ++i) change_[i] = coordinates_[i] - change_[i];
    excess_ = change_;
    qr_.to_coefficients(change_);
    double length = 1;
    const Index blocking = ratio_test(length);
    add_scaled(coordinates_, -length, excess_);
    qr_.add_combination(dual_, coordinates_);
    move(length, blocking);
    return blocking >= 0;
  }

  // Raises the worst violator's value, refitting the others and dropping those that reach 0, until it is optimal.
  Outcome enter() {
    const bool ended = Index(support_.size()) == rules_.max_atoms || (!lasso_ && norm(dual_) <= problem_.max_residual);
    const Index atom = ended ? -1 : choose();
    if (atom < 0) return kFinished;
    bool independent = project(atom);
    Member entering{atom, 1, 0};
    double violation = violation_of(entering);
    if (!(violation > 0)) return kFinished;
    for (;; independent = project(atom)) {
      const double curvature = dot(rest_, rest_);
      double length = independent ? std::max(violation, 0.0) / curvature : kInfinity;
      for (double& entry : change_) entry *= -entering.sign;
      const Index blocking = ratio_test(length);
      if (length == kInfinity) return kStuck;
      entering.value += entering.sign * length;
      violation -= length * curvature;
      dual_.resize(rest_.size());
      add_scaled(dual_, -entering.sign * length, rest_);
      move(length, blocking);
      if (blocking < 0) return append(entering), kMoved;
    }
  }

  // Sets the sign of the atom last projected. Returns how far it passes its penalty, or 0 if that is only rounding.
  double violation_of(Member& entering) {
    // The support's gradients should be 0, so what they hold is error, which this atom's shares.
    double correlation = correlations_[entering.atom], entries = magnitude_product(entering.atom);
    for (std::size_t i = 0; i < support_.size(); ++i) {
      const Member& member = support_[i];
      const double shrinkage = problem_.l2 > 0 ? root_l2(member.atom) * dual_[signal_->features + i] : 0;
      correlation -= change_[i] * (correlations_[member.atom] + shrinkage - member.sign * l1(member.atom));
      entries += std::abs(change_[i]) * (magnitude_product(member.atom) + std::abs(shrinkage));
    }
    entering.sign = rules_.positive || correlation > 0 ? 1 : -1;
    const double violation = entering.sign * correlation - l1(entering.atom);
    const double noise = 2 * kEps * (entries + norm(rest_) * norm(dual_));
    return violation > noise + problem_.tolerance / 4 * l1(entering.atom) ? violation : 0;
  }

  // The worst violator, or -1. It also finds `correlations_`.
  Index choose() {
    correlations_.resize(signal_->atoms);
    scores_.resize(signal_->atoms);
    for (Index k = 0; k < signal_->atoms; ++k) {
      correlations_[k] = mask_factor(k) * product(k, dual_);
      scores_[k] = (rules_.positive ? correlations_[k] : std::abs(correlations_[k])) - l1(k);
    }
    for (const Member& member : support_) scores_[member.atom] = 0;
    Index best = std::max_element(scores_.begin(), scores_.end()) - scores_.begin();
    if (!(scores_[best] > 0)) return -1;
    if (!lasso_ && scores_[best] > 0.99 * norm(dual_)) return nearest_in_angle();
    return rules_.order_recursive ? greatest_fall(best) : best;
  }

  // The atom that lowers the residual most, or else `best`.
  Index greatest_fall(Index best) {
    const Index atoms = signal_->atoms;
    if (measured_ == 0) {
      distances_.resize(atoms);
      for (Index k = 0; k < atoms; ++k) {
        rest_.assign(signal_->features, 0);
        add_atom(rest_, k, 1);
        distances_[k] = dot(rest_, rest_);
      }
    }
    for (; measured_ < Index(support_.size()); ++measured_) {
      for (Index k = 0; k < atoms; ++k)
        distances_[k] -= std::pow(mask_factor(k) * product(k, qr_.direction(measured_)), 2);
    }
    const double error = 8 * kEps * norm(dual_);  // Taking it off gives a tie to the atom furthest from the span.
    double highest = 0;
    for (Index k = 0; k < atoms; ++k) {
      if (!(scores_[k] > error)) continue;
      if (distances_[k] < 1e-12) project(k), distances_[k] = dot(rest_, rest_);  // Cancellation has left few digits.
      const double distance = std::sqrt(distances_[k]), score = scores_[k] - error;
      if (distance > 32 * kEps && score > highest * distance) highest = score / distance, best = k;
    }
    return best;
  }

  // The atoms' norms are 1 only to the precision of T, which would decide among cosines near 1.
  Index nearest_in_angle() {
    const double close = 0.99 * norm(dual_);
    double least = kInfinity;
    Index best = -1;
    for (Index k = 0; k < signal_->atoms; ++k) {
      if (!(scores_[k] > close)) continue;
      rest_ = dual_;
      add_atom(rest_, k, -correlations_[k]);
      if (const double remainder = norm(rest_); remainder < least) least = remainder, best = k;
    }
    return best;
  }

  // Leaves an atom's part outside the span in `rest_`, and its nearest combination in `change_`.
  // Returns whether it is outside by more than rounding.
  bool project(Index atom) {
    rest_.assign(signal_->features + (problem_.l2 > 0 ? support_.size() + 1 : 0), 0);
    add_atom(rest_, atom, 1);
    if (problem_.l2 > 0) rest_.back() = root_l2(atom);
    qr_.split(rest_, coordinates_);
    change_ = coordinates_;
    qr_.to_coefficients(change_);
    return norm(rest_) > 4 * kEps * (1 + norm(change_));
  }

  void append(Member member) {
    qr_.add(rest_, coordinates_);
    support_.push_back(member);
  }

  // Shortens `length` so that the values keep their signs along `change_`. Returns the position that stops them, or -1.
  Index ratio_test(double& length) const {
    Index blocking = -1;
    for (std::size_t i = 0; (lasso_ || rules_.positive) && i < support_.size(); ++i) {
      if (!(change_[i] * support_[i].sign < 0)) continue;
      const double reach = std::max(-support_[i].value / change_[i], 0.0);
      if (reach < length) length = reach, blocking = i;
    }
    return blocking;
  }

  void move(double length, Index blocking) {
    for (std::size_t i = 0; i < support_.size(); ++i) support_[i].value += length * change_[i];
    if (blocking < 0) return;
    support_.erase(support_.begin() + blocking);
    qr_.remove(blocking);
    measured_ = 0;
    if (!(problem_.l2 > 0)) return;
    qr_.erase_feature(signal_->features + blocking);
    dual_.erase(dual_.begin() + signal_->features + blocking);
  }

  // Rounds the values to T. Returns whether the true residual is the one that the search ended with.
  bool polish() {
    drift();
    qr_.split(rest_, change_);
    qr_.to_coefficients(change_);
    double length = 1;
    if (ratio_test(length) < 0) move(length, -1);
    for (Member& member : support_) {
      member.value = (lasso_ || rules_.positive) && member.value * member.sign < 0 ? 0 : T(member.value);
    }
    const double error = drift() + kEps * code_norm();  // Restoring the units rounds them again.
    return error <= 4 * rounding() || error * error / 2 <= problem_.tolerance * objective();
  }

  // Whether an unpenalised atom is outside the span by rounding alone, so that the data leave the fit open.
  bool rounding_decides() {
    qr_.split(dual_, coordinates_);  // The part in the span is the penalties', and no atom can fit it.
    const double size = norm(dual_);
    if (size <= rounding() / 2) return false;
    for (Index k = 0; k < signal_->atoms; ++k) {
      if (!(l1(k) < 32 * kEps * size)) continue;
      const double correlation = std::abs(mask_factor(k) * product(k, dual_));
      if (!(correlation > 1e-12 * size && correlation < 1e4 * kEps * size)) continue;
      excess_.assign(signal_->features, 0);
      add_atom(excess_, k, 1);
      bool duplicate = false;
      for (const Member& member : support_)
        duplicate |= std::abs(mask_factor(member.atom) * product(member.atom, excess_)) > 1 - 8 * kEps;
      project(k);
      if (!duplicate && norm(rest_) < 8 * kEps * (1 + norm(change_))) return true;
    }
    return false;
  }

  void write(Index* atoms, T* values, Index& size) const {
    size = 0;
    for (const Member& member : support_) {
      if (is_written(member)) atoms[size] = member.atom, values[size++] = T(member.value);
    }
  }

  bool is_written(const Member& member) const { return rules_.positive ? T(member.value) > 0 : T(member.value) != 0; }

  // The l2 penalty acts as one more feature for each atom of the support.
  void find_residual() {
    residual_.assign(signal_->entries, signal_->entries + signal_->features);
    for (const Member& member : support_) {
      add_atom(residual_, member.atom, -member.value);
      if (problem_.l2 > 0) residual_.push_back(-member.value * root_l2(member.atom));
    }
  }

  // The distance of the true residual from `dual_`. Their difference is left in `rest_`.
  double drift() {
    find_residual();
    rest_ = residual_;
    add_scaled(rest_, -1, dual_);
    return norm(rest_);
  }

  // With what rounding the values may add, so that a runaway code never looks best.
  double objective() {
    find_residual();
    double total = dot(residual_, residual_) / 2;
    for (const Member& member : support_)
      total += (l1(member.atom) + kEps * kEps / 2 * std::abs(member.value)) * std::abs(member.value);
    return total;
  }

  double code_norm() const {
    double energy = 0;
    for (const Member& member : support_) energy += member.value * member.value;
    return std::sqrt(energy);
  }

  double rounding() const { return rounding_error<T>(signal_norm_, code_norm()); }

  double mask_factor(Index atom) const { return signal_->mask_factors ? signal_->mask_factors[atom] : 1; }
  double l1(Index atom) const {
    return problem_.multiplier * (problem_.weights ? problem_.weights[atom] : 1) * signal_->inverse_norm(atom);
  }
  double root_l2(Index atom) const { return std::sqrt(problem_.l2) * signal_->inverse_norm(atom); }
  const T* unit(Index atom) const { return signal_->unit + atom * signal_->features; }

  void add_atom(Doubles& to, Index atom, double factor) const {
    const T *entries = unit(atom), *observed = signal_->observed;
    factor *= mask_factor(atom);
    for (Index f = 0, features = signal_->features; f < features; ++f)
      to[f] += factor * (observed ? observed[f] * entries[f] : entries[f]);
  }

  // Of an unit atom with a vector that is 0 where the signal is missing.
  double product(Index atom, const Doubles& vector) const {
    using Narrow = typename VectorOf<T, kLanes<double> * sizeof(T)>::type;
    const T* entries = unit(atom);
    Vector<double> sums{};
    Index f = 0;
    for (Narrow part; f + kLanes<double> <= signal_->features; f += kLanes<double>) {
      std::memcpy(&part, entries + f, sizeof part);
      sums += __builtin_convertvector(part, Vector<double>) * load(vector.data() + f);
    }
    double total = reduce<Sum>(sums);
    for (; f < signal_->features; ++f) total += entries[f] * vector[f];
    return total;
  }

  // The size of the terms in an atom's correlation with `dual_`.
  double magnitude_product(Index atom) const {
    double total = 0;
    for (Index f = 0; f < signal_->features; ++f) total += std::abs(unit(atom)[f] * dual_[f]);
    return mask_factor(atom) * total;
  }

  const Signal<T>* signal_ = nullptr;
  LassoProblem<T> problem_{};
  Rules rules_{};
  bool lasso_ = false;
  double signal_norm_ = 0;
  std::vector<Member> support_;
  QR qr_;
  // The residual, carried from step to step. One computed afresh would bury a small penalty in rounding.
  Doubles dual_;
  Doubles residual_, rest_, coordinates_, change_, excess_, correlations_, scores_;
  Doubles distances_;  // Squared, of each atom from the span of the first `measured_` directions.
  Index measured_ = 0;
};

JAXDICT_END_TARGET
