// The lasso, by an active set: add the atom that most violates the optimality conditions, then walk
// to the minimum over the support, dropping atoms whose coefficients reach zero. Every round lowers
// the objective, so ties and duplicate atoms need no special care.

template <class T, bool Positive>
struct LassoRanking {
  const T* thresholds;
  BestScore<T> best;

  void offer(Index k, Vector<T> correlations, Vector<T>) {
    best.offer((Positive ? correlations : magnitude(correlations)) - load(thresholds + k));
  }
};

template <class T, bool Positive>
class Lasso {
 public:
  Lasso(const LassoTask<T>& task)
      : task_(task), support_(task.atoms, task.width), thresholds_(task.width), initial_(task.width),
        row_(task.width), signs_(task.atoms), values_(task.atoms), fitted_(task.atoms) {}

  // `start` and `step` return whether another step should follow.
  bool start(const Signal<T>& signal) {
    signal_ = &signal;
    support_.start(signal);
    l1_ = std::min(*task_.l1[signal.item] / signal.scale, std::numeric_limits<T>::max());
    l2_ = *task_.l2[signal.item];
    tolerance_ = *task_.tolerance[signal.item];
    steps_ = checks_ = 0;
    verdict_ = kOpen;
    std::copy_n(signal.correlations, task_.width, initial_.data());
    T* thresholds = thresholds_;
    for (Index k = 0, width = task_.width; k < width; ++k) thresholds[k] = penalty(k);
    next_ = worst_violator();
    return true;
  }

  bool step() {
    // A search that takes longer is creeping through rounding errors.
    const bool in_time = ++steps_ <= std::min(task_.max_steps, 16 * (support_.size() + 4));
    if (in_time && enter()) return true;
    // Rounding builds up in the running correlations, so the verdict rests on fresh ones.
    refresh_correlations();
    if ((verdict_ = judge_gap()) != kOpen || ++checks_ == 4 || !in_time) return false;
    for (Index i = 0; i < support_.size(); ++i) support_.lower(i, excess(support_.atoms()[i], signs_[i]));
    settle();
    next_ = worst_violator();
    return true;
  }

  void finish() {
    const Signal<T>& signal = *signal_;
    T* values = task_.values[signal.item];
    Index size = support_.size();
    bool finite = signal.finite, optimal = verdict_ == kClosed;
    if (!optimal) {
      const Goal goal{true, Positive, false, task_.atoms, task_.max_steps - steps_ + 1, l1_, l2_, tolerance_, 0};
      optimal = refinement_.solve(signal, goal, support_.atoms(), values_, size);
    }
    std::fill_n(values, task_.atoms, T(0));
    for (Index i = 0; i < size; ++i) {
      const Index atom = support_.atoms()[i];
      finite &= std::isfinite(values[atom] = values_[i] * signal.inverse_norm(atom) * signal.scale);
    }
    *task_.status[signal.item] = !finite ? kNonFinite : optimal ? kOk : kNotConverged;
  }

 private:
  using Ranking = LassoRanking<T, Positive>;
  enum Verdict { kOpen, kClosed, kHiddenByRounding };

  // The penalties on a unit atom's coefficient. The l2 term acts as an addition to the Gram diagonal.
  T penalty(Index atom) const { return l1_ * signal_->inverse_norm(atom); }
  T ridge(Index atom) const { return l2_ * signal_->inverse_norm(atom) * signal_->inverse_norm(atom); }
  T excess(Index atom, T sign) const { return signal_->correlations[atom] - sign * penalty(atom); }

  Index worst_violator() {
    const T* correlations = signal_->correlations;
    Ranking ranking{thresholds_, {}};
    for (Index k = 0, width = task_.width; k < width; k += kLanes<T>)
      ranking.offer(k, load(correlations + k), Vector<T>{});
    return ranking.best.position(task_.atoms);
  }

  // Adds the worst violator; false if there is none beyond rounding.
  bool enter() {
    const Index atom = next_;
    if (atom < 0) return false;
    const T sign = signal_->correlations[atom] > 0 ? 1 : -1, violation = sign * excess(atom, sign);
    if (!above_noise(4 * violation, signal_->energy)) return false;
    const T diagonal = 1 + ridge(atom);
    T pivot = support_.pivot(atom, diagonal), value = 0;
    // For a near duplicate, the first atom to leave may be a bystander, so room is made until it fits.
    while (!support_.independent(pivot, fitted_) && make_room(sign, violation / std::max(pivot, T(0)), value)) {
      pivot = support_.pivot(atom, diagonal);
    }
    if (!(pivot > kEpsilon<T>) || support_.size() == task_.atoms) return false;

    const T* row = signal_->gram_row(atom);
    if (diagonal != 1) {
      std::copy_n(row, task_.width, row_.data());
      row_[atom] = diagonal;
      row = row_;
    }
    signs_[support_.size()] = sign;
    values_[support_.size()] = value;
    thresholds_[atom] = std::numeric_limits<T>::max();  // Keeps it out of the ranking.
    Ranking ranking{thresholds_, {}};
    support_.add(atom, row, pivot, excess(atom, sign), ranking);
    next_ = settle() ? worst_violator() : ranking.best.position(task_.atoms);
    return next_ != atom;  // Rounding can turn an atom straight out again.
  }

  // An atom in the span can take over from its combination, in `fitted_`, at no cost to the fit.
  // Lets it, up to `limit`, until some atom is no longer needed, and drops that one.
  bool make_room(T sign, T limit, T& value) {
    Index blocking = -1;
    for (Index i = 0; i < support_.size(); ++i) {
      const T rate = sign * signs_[i] * fitted_[i];
      if (rate > 0 && std::abs(values_[i]) < limit * rate) limit = std::abs(values_[i]) / rate, blocking = i;
    }
    if (blocking < 0) return false;
    value += sign * limit;
    for (Index i = 0; i < support_.size(); ++i) values_[i] -= sign * limit * fitted_[i];
    drop(blocking);
    return true;
  }

  // Returns whether any atom was dropped.
  bool settle() {
    for (bool dropped = false;; dropped = true) {
      const Index blocking = support_.walk(values_, signs_, fitted_);
      if (blocking < 0) return dropped;
      drop(blocking);
    }
  }

  void drop(Index position) {
    const Index atom = support_.atoms()[position], size = support_.size();
    thresholds_[atom] = penalty(atom);
    std::copy(values_ + position + 1, values_ + size, values_ + position);
    std::copy(signs_ + position + 1, signs_ + size, signs_ + position);
    support_.remove(position);
  }

  void refresh_correlations() {
    const Signal<T>& signal = *signal_;
    const Index *atoms = support_.atoms(), size = support_.size();
    if (signal.gram) {
      std::copy_n(initial_.data(), task_.width, signal.correlations);
      for (Index i = 0; i < size; ++i)
        add_scaled(signal.correlations, -values_[i], signal.gram_row(atoms[i]), task_.width);
    } else {
      signal.correlate(signal.residual(atoms, values_, size), signal.correlations);
    }
    for (Index i = 0; i < size; ++i) signal.correlations[atoms[i]] -= ridge(atoms[i]) * values_[i];
  }

  // As `plainly_optimal` in coders/duality.py.
  Verdict judge_gap() const {
    const T* correlations = signal_->correlations;
    T length = 0, cost = 0, alignment = 0, misfit = signal_->energy;
    for (Index i = 0; i < support_.size(); ++i) {
      const Index atom = support_.atoms()[i];
      length += std::abs(values_[i]);
      cost += penalty(atom) * std::abs(values_[i]);
      alignment += values_[i] * correlations[atom];
      misfit -= values_[i] * (initial_[atom] + correlations[atom]);
    }
    misfit = std::max(misfit, T(0));
    const T noise = correlation_error(std::sqrt(signal_->energy), length);
    if (!(noise <= std::sqrt(kEpsilon<T>) * least_penalty())) return kHiddenByRounding;
    T* shrinkages = row_;
    for (Index k = 0, width = task_.width; k < width; ++k) {
      const T pull = (Positive ? correlations[k] : std::abs(correlations[k])) - noise, limit = penalty(k);
      shrinkages[k] = T(pull > limit) * (pull - limit) / (std::abs(pull) + std::numeric_limits<T>::min());
    }
    Vector<T> largest{};
    for (Index k = 0; k < task_.width; k += kLanes<T>) largest = larger(largest, load(shrinkages + k));
    const T shrinkage = reduce<Largest>(largest);
    const T gap = shrinkage * shrinkage * misfit / 2 + cost - (1 - shrinkage) * alignment;
    return gap <= tolerance_ * (misfit / 2 + cost) + noise * length ? kClosed : kOpen;
  }

  // Over the atoms that the signal can see.
  T least_penalty() const {
    Vector<T> longest{};
    for (Index k = 0; k < task_.width; k += kLanes<T>) {
      const Vector<T> inverse =
          load(signal_->inverse_norms + k) * (signal_->stretch ? load(signal_->stretch + k) : Vector<T>{} + 1);
      longest = larger(longest, inverse > 0 ? 1 / inverse : Vector<T>{});
    }
    return l1_ / reduce<Largest>(longest);
  }

  const LassoTask<T>& task_;
  Support<T> support_;
  Refinement<T> refinement_;
  Scratch<T> thresholds_, initial_, row_, signs_, values_, fitted_;
  const Signal<T>* signal_ = nullptr;
  T l1_ = 0, l2_ = 0, tolerance_ = 0;
  Index next_ = -1, steps_ = 0, checks_ = 0;
  Verdict verdict_ = kOpen;
};

template <class T>
void run(const LassoTask<T>& task, Queue& queue) {
  if (task.positive) return run_in_pairs<Lasso<T, true>>(task, queue);
  run_in_pairs<Lasso<T, false>>(task, queue);
}
