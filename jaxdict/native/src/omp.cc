// Orthogonal matching pursuit.

#include "refinement.h"
#include "support.h"

JAXDICT_BEGIN_TARGET

// Ranks atoms by correlation, or by how far each would lower the residual.
template <class T, bool Positive, bool OrderRecursive>
struct OmpRanking {
  T* distances;  // Squared, of each atom from the span.
  BestScore<T> best;

  void offer(Index k, Vector<T> correlations, Vector<T> new_direction) {
    Vector<T> scores = Positive ? correlations : magnitude(correlations);
    if constexpr (OrderRecursive) {
      const Vector<T> left = load(distances + k) - new_direction * new_direction;
      store(distances + k, left);
      // Raising each distance by its error gives a tie to the atom furthest from the span.
      scores = scores * magnitude(correlations) / (magnitude(left) + 8 * kEpsilon<T>);
    }
    best.offer(scores);
  }
};

template <class T, bool Positive, bool OrderRecursive>
class Omp {
 public:
  Omp(const OmpTask<T>& task)
      : task_(task), support_(task.sparsity, task.width), distances_(task.width), fitted_(task.sparsity),
        feasible_(task.sparsity) {}

  // `start` and `step` return whether another step should follow.
  bool start(const Signal<T>& signal) {
    signal_ = &signal;
    support_.start(signal);
    limit_ = *task_.max_residual[signal.item] / signal.scale;
    energy_ = signal.energy;
    rounds_ = 0;
    least_pivot_ = 1;
    tied_ = false;
    if ((reached_ = signal.energy == 0 || within_limit())) return false;
    if (OrderRecursive) std::fill_n(distances_.data(), signal.width, T(1));
    next_ = best_atom();
    tied_ = first_choice_is_tied();
    return true;
  }

  bool step() {
    if (next_ < 0) return false;
    const T correlation = signal_->correlations[next_], pivot = support_.pivot(next_);
    if (!above_noise(correlation, signal_->energy) || !support_.independent(pivot, fitted_)) return false;
    least_pivot_ = std::min(least_pivot_, pivot);
    if (!Positive && is_last(correlation * correlation / pivot)) {
      energy_ -= support_.add_last(next_, pivot, correlation);
      reached_ = within_limit();
      return false;
    }
    Ranking ranking{distances_, {}};
    energy_ -= support_.add(next_, signal_->gram_row(next_), pivot, correlation, ranking);
    next_ = Positive && drop_negative() ? best_atom() : ranking.best.position(signal_->atoms);
    reached_ = within_limit();
    // Only a non-negative fit drops atoms, and so can take more rounds than it keeps atoms.
    return !reached_ && support_.size() < task_.sparsity && ++rounds_ < 4 * task_.sparsity;
  }

  void finish() {
    const Signal<T>& signal = *signal_;
    std::int32_t* indices = task_.indices[signal.item];
    T* values = task_.values[signal.item];
    Index size = support_.size();
    bool finite = signal.finite, optimal = reached_ || !(limit_ > 0);
    support_.coefficients(fitted_);
    if (signal.energy > 0 && !trusted()) {
      const Rules rules{Positive, OrderRecursive, task_.sparsity, 100 * task_.sparsity};
      optimal = refinement_.solve_omp(signal, limit_, kTolerance, rules, support_.atoms(), fitted_, size);
    }
    for (Index i = 0; i < size; ++i) {
      indices[i] = std::int32_t(support_.atoms()[i]);
      values[i] = fitted_[i] * signal.inverse_norm(indices[i]) * signal.scale;
      finite &= std::isfinite(values[i]);
    }
    std::fill(indices + size, indices + task_.sparsity, 0);
    std::fill(values + size, values + task_.sparsity, T(0));
    *task_.status[signal.item] = !finite ? kNonFinite : optimal ? kOk : kNotConverged;
  }

 private:
  using Ranking = OmpRanking<T, Positive, OrderRecursive>;

  static constexpr double kTolerance = 1e-6;  // As in coders/omp/coder.py.

  // Whether the fit in `fitted_` can be trusted, by the rules of coders/omp/error_bounds.py.
  bool trusted() const {
    const Signal<T>& signal = *signal_;
    const Index size = support_.size();
    const T norm = std::sqrt(signal.energy), floor = kMaxGrowth * kEpsilon<T> * norm;
    T length = 0;
    for (Index i = 0; i < size; ++i) length += std::abs(fitted_[i]);
    const T noise = correlation_error(norm, length), error = noise / std::sqrt(least_pivot_);
    const auto accurate = [&](T energy) { return error * error <= std::max(16 * kEpsilon<T> * energy, floor * floor); };
    const bool ended = reached_ || size == task_.sparsity || (Positive && others_point_away(error));
    if (OrderRecursive && size > 0 && some_unranked(norm)) return false;
    const bool running_energy_holds = !reached_ || length <= 8 * norm;
    if (ended && !tied_ && running_energy_holds && accurate(energy_ - energy_error() - noise * length)) return true;

    const T* residual = signal.residual(support_.atoms(), fitted_, size);
    const T energy = dot(residual, residual, task_.features), misfit = std::sqrt(energy);
    if (reached_ && misfit > limit_) return false;
    return (misfit <= 4 * rounding_error(norm, length) || (ended && !tied_)) && accurate(energy);
  }

  bool others_point_away(T margin) const {
    Index undecided = 0;
    for (Index k = 0; k < task_.atoms; ++k)
      undecided += signal_->correlations[k] > -margin && signal_->inverse_norm(k) > 0;
    return undecided == support_.size();
  }

  bool some_unranked(T norm) const {
    Vector<T> largest{};
    for (Index k = 0; k < task_.width; k += kLanes<T>) {
      const Vector<T> sizes = magnitude(load(signal_->correlations + k));
      largest = larger(largest, load(distances_ + k) < 800 * kEpsilon<T> ? sizes : Vector<T>{});
    }
    return reduce<Largest>(largest) > 32 * kEpsilon<T> * norm;
  }

  // Cosines near 1 round to the same number.
  bool first_choice_is_tied() const {
    const T best = next_ < 0 ? 0 : std::abs(signal_->correlations[next_]);
    if (!(best * best > T(0.998) * signal_->energy)) return false;
    Index rivals = 0;
    for (Index k = 0; k < task_.atoms; ++k)
      rivals += std::abs(signal_->correlations[k]) > best * (1 - 16 * kEpsilon<T>);
    return rivals > 1;
  }

  Index best_atom() {
    const T* correlations = signal_->correlations;
    Ranking ranking{distances_, {}};
    for (Index k = 0, width = task_.width; k < width; k += kLanes<T>) {
      ranking.offer(k, load(correlations + k), Vector<T>{});
    }
    return ranking.best.position(task_.atoms);
  }

  // The running energy loses digits to cancellation.
  T energy_error() const { return 256 * kEpsilon<T> * signal_->energy; }

  // Whether the search is sure to end with an atom that lowers the energy by `fall`.
  bool is_last(T fall) const {
    return support_.size() + 1 == task_.sparsity ||
           (limit_ > 0 && energy_ - fall + 2 * energy_error() < limit_ * limit_);
  }

  // Close calls go to the residual itself.
  bool within_limit() {
    if (!(limit_ > 0)) return false;
    if (std::abs(energy_ - limit_ * limit_) < energy_error()) {
      support_.coefficients(fitted_);
      const T* residual = signal_->residual(support_.atoms(), fitted_, support_.size());
      energy_ = dot(residual, residual, task_.features);
    }
    return energy_ <= limit_ * limit_;
  }

  // Returns whether any atom was dropped.
  bool drop_negative() {
    feasible_[support_.size() - 1] = 0;
    for (bool dropped = false;; dropped = true) {
      const Index size = support_.size(), blocking = support_.walk(feasible_, nullptr, fitted_);
      if (blocking < 0) return dropped;
      std::copy(feasible_ + blocking + 1, feasible_ + size, feasible_ + blocking);
      energy_ += support_.remove(blocking);
      const T* direction = support_.row(size - 1);
      for (Index k = 0; OrderRecursive && k < task_.width; ++k) distances_[k] += direction[k] * direction[k];
    }
  }

  const OmpTask<T>& task_;
  Support<T> support_;
  Refinement<T> refinement_;
  Scratch<T> distances_, fitted_, feasible_;
  const Signal<T>* signal_ = nullptr;
  T limit_ = 0, energy_ = 0;  // The norm to reach, and the residual's squared norm.
  T least_pivot_ = 1;
  Index next_ = -1, rounds_ = 0;
  bool reached_ = false, tied_ = false;
};

template <class Solver, class T>
void run_omp(const OmpTask<T>& task, Queue& queue) {
  Solver solvers[] = {task, task};
  for_each_signal(task, queue, solvers);
}

template <class T>
void run(const OmpTask<T>& task, Queue& queue) {
  if (task.positive && task.order_recursive) return run_omp<Omp<T, true, true>>(task, queue);
  if (task.positive) return run_omp<Omp<T, true, false>>(task, queue);
  if (task.order_recursive) return run_omp<Omp<T, false, true>>(task, queue);
  run_omp<Omp<T, false, false>>(task, queue);
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(OmpTask)
