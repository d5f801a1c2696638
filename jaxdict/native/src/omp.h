// Orthogonal matching pursuit.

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
      scores = left > kMinPivot<T> ? scores * magnitude(correlations) / larger(left, Vector<T>{} + kSafePivot<T>) : Vector<T>{};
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
    if ((reached_ = within_limit())) return false;
    if (OrderRecursive) std::fill_n(distances_.data(), signal.width, T(1));
    next_ = best_atom();
    return true;
  }

  bool step() {
    if (next_ < 0) return false;
    const T correlation = signal_->correlations[next_], pivot = support_.pivot(next_);
    if (!above_noise(correlation, signal_->energy) || !support_.independent(pivot, fitted_)) return false;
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
    const Index size = support_.size();
    bool finite = signal.finite;
    support_.coefficients(fitted_);
    for (Index i = 0; i < size; ++i) {
      indices[i] = std::int32_t(support_.atoms()[i]);
      values[i] = fitted_[i] * signal.inverse_norm(indices[i]) * signal.scale;
      finite &= std::isfinite(values[i]);
    }
    std::fill(indices + size, indices + task_.sparsity, 0);
    std::fill(values + size, values + task_.sparsity, T(0));
    *task_.status[signal.item] = !finite ? kNonFinite : limit_ > 0 && !reached_ ? kNotConverged : kOk;
  }

 private:
  using Ranking = OmpRanking<T, Positive, OrderRecursive>;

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
    return support_.size() + 1 == task_.sparsity || (limit_ > 0 && energy_ - fall + 2 * energy_error() < limit_ * limit_);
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
  Scratch<T> distances_, fitted_, feasible_;
  const Signal<T>* signal_ = nullptr;
  T limit_ = 0, energy_ = 0;  // The norm to reach, and the residual's squared norm.
  Index next_ = -1, rounds_ = 0;
  bool reached_ = false;
};

template <class T>
void run(const OmpTask<T>& task, Queue& queue) {
  if (task.positive && task.order_recursive) return run_in_pairs<Omp<T, true, true>>(task, queue);
  if (task.positive) return run_in_pairs<Omp<T, true, false>>(task, queue);
  if (task.order_recursive) return run_in_pairs<Omp<T, false, true>>(task, queue);
  run_in_pairs<Omp<T, false, false>>(task, queue);
}
