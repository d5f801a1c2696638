// Sparse Bayesian learning, as in coders/bayes/evidence.py, on just the observed entries and the live atoms.

#include "rounding.h"
#include "signals.h"
#include "whitener.h"

JAXDICT_BEGIN_TARGET

template <class T>
class Bayes {
 public:
  Bayes(const BayesTask<T>& task)
      : task_(task), limit_(round_up(task.features, kLanes<T>)), atoms_(task.atoms), seen_(limit_),
        rows_(task.atoms * limit_), scaled_((task.atoms + limit_ + kRows) * limit_), block_(kRows * limit_),
        entries_(limit_), white_(limit_), residual_(limit_), first_(limit_), second_(limit_), priors_(task.atoms),
        means_(task.atoms), determination_(task.atoms), ratios_(task.atoms), pruned_(task.atoms) {}

  // `start` and `step` return whether another step should follow.
  bool start(const Signal<T>& signal) {
    signal_ = &signal;
    size_ = live_ = dead_ = steps_ = 0;
    for (Index f = 0; f < task_.features; ++f) {
      if (!signal.observed || signal.observed[f]) seen_[size_++] = f;
    }
    stride_ = round_up(size_, kLanes<T>);
    compact(signal.entries, 1, entries_);
    const T* given = task_.priors ? task_.priors[signal.item] : nullptr;
    Index visible = 0;
    for (Index k = 0; k < task_.atoms; ++k) visible += signal.inverse_norm(k) > 0;
    for (Index k = 0; k < task_.atoms; ++k) {
      if (!(signal.inverse_norm(k) > 0)) continue;
      const T prior = given ? square(std::sqrt(given[k]) / unit_of(k)) : signal.energy / visible;
      if (prior > 0) admit(k, prior);
    }
    const T power = signal.energy / std::max<Index>(size_, 1);
    noise_ = task_.learns_noise ? power / 10 : square(*task_.noise_std[signal.item] / signal.scale);
    least_noise_ = visible >= size_ ? square(*task_.min_noise[signal.item]) * power : 0;
    if (task_.learns_noise) noise_ = std::max(noise_, least_noise_);
    infer();
    converged_ = is_stationary();
    return !converged_ && task_.steps > 0;
  }

  bool step() {
    update();
    infer();
    converged_ = is_stationary();
    return !converged_ && ++steps_ < task_.steps;
  }

  void finish() {
    const Signal<T>& signal = *signal_;
    T *mean = task_.mean[signal.item], *variance = task_.variance[signal.item], *prior = task_.prior[signal.item];
    for (T* row : {mean, variance, prior}) std::fill_n(row, task_.atoms, T(0));
    bool finite = signal.finite;
    for (Index i = 0; i < live_; ++i) {
      const Index k = atoms_[i];
      finite &= std::isfinite(mean[k] = means_[i] * unit_of(k));
      prior[k] = priors_[i] * square(unit_of(k));
      variance[k] = prior[k] * (1 - determination_[i]);
    }
    T cost = dot(white_.data(), white_.data(), stride_) + size_ * (std::log(T(2 * M_PI)) + 2 * std::log(signal.scale));
    cost += first_.log_determinant() + (ill_conditioned_ ? second_.log_determinant() : 0);
    *task_.log_evidence[signal.item] = -cost / 2;
    *task_.noise[signal.item] = std::sqrt(noise_) * signal.scale;
    find_defect();
    const T allowed = std::max(effective_noise_ * size_ / 16, square(8 * kMaxGrowth * kEpsilon<T>) * signal.energy);
    const bool accurate = dot(residual_.data(), residual_.data(), stride_) <= allowed;
    const bool unresolved = !task_.learns_noise && 2 * noise_ < effective_noise_ &&
                            noise_ * size_ > square(kEpsilon<T> / 4) * signal.energy;
    *task_.status[signal.item] = !finite ? kNonFinite : converged_ && accurate && !unresolved ? kOk : kNotConverged;
  }

 private:
  static constexpr T kWeaklyDetermined = 0.05;

  static T square(T value) { return value * value; }
  T unit_of(Index atom) const { return signal_->inverse_norm(atom) * signal_->scale; }

  void compact(const T* from, T factor, T* to) const {
    for (Index f = 0, size = size_; f < size; ++f) to[f] = factor * from[size == task_.features ? f : seen_[f]];
    std::fill(to + size_, to + stride_, T(0));
  }

  void compact_atom(Index atom, T* to) const {
    compact(signal_->unit + atom * task_.features, signal_->mask_factors ? signal_->mask_factors[atom] : 1, to);
  }

  void admit(Index atom, T prior) {
    compact_atom(atom, rows_ + live_ * stride_);
    atoms_[live_] = atom;
    priors_[live_++] = prior;
  }

  // The posterior under the present priors. coders/bayes/whitening.py says why it may take two factors.
  void infer() {
    T total = 0;
    for (Index i = 0; i < live_; ++i) {
      const T deviation = std::sqrt(priors_[i]);
      total += priors_[i];
      for (Index f = 0; f < stride_; f += kLanes<T>)
        store(scaled_ + i * stride_ + f, deviation * load(rows_ + i * stride_ + f));
    }
    const T floor = 4 * kEpsilon<T> * (total + signal_->energy);
    effective_noise_ = std::max(noise_, 8 * kEpsilon<T> * floor);
    if (!(effective_noise_ > 0)) effective_noise_ = 1;
    ill_conditioned_ = effective_noise_ < 16 * floor;
    first_.factorise(scaled_, live_, size_, std::max(effective_noise_, floor));
    first_.template whiten<1>(entries_, white_);
    if (ill_conditioned_) {
      for (Index i = 0; i < live_; i += kRows) {
        first_.template whiten<kRows>(scaled_ + i * stride_, block_);
        std::copy_n(block_.data(), kRows * stride_, scaled_ + i * stride_);
      }
      first_.write_rows(std::sqrt(effective_noise_), scaled_ + live_ * stride_);
      second_.factorise(scaled_, live_ + size_, size_, 0);
      std::copy_n(white_.data(), stride_, residual_.data());
      second_.template whiten<1>(residual_, white_);
      measure_atoms();
      refine();
    }
    measure_atoms();
  }

  // A step of iterative refinement of `white_`, on the true residual.
  void refine() {
    find_defect();
    first_.template whiten<1>(residual_, block_);
    second_.template whiten<1>(block_, residual_);
    add_scaled(white_.data(), T(1), residual_.data(), stride_);
  }

  // Leaves the true residual, less the one that the posterior implies, in `residual_`.
  void find_defect() {
    find_residual();
    for (Index f = 0; f < stride_; ++f) residual_[f] = entries_[f] - residual_[f];
    subtract_rows(residual_.data(), means_.data(), rows_.data(), live_, stride_);
  }

  // What the posterior mean leaves of the signal: the noise variance times C⁻¹x.
  void find_residual() {
    for (Index f = 0; f < stride_; ++f) residual_[f] = effective_noise_ * white_[f];
    if (ill_conditioned_) second_.apply_transposed(residual_);
    first_.apply_transposed(residual_);
  }

  void measure_atoms() {
    for (Index first = 0; first < live_; first += kRows) {
      (ill_conditioned_ ? second_ : first_).template whiten<kRows>(scaled_ + first * stride_, block_);
      for (Index i = first; i < std::min(first + kRows, live_); ++i) {
        const T* whitened = block_ + (i - first) * stride_;
        const T quality = dot(whitened, white_.data(), stride_), share = dot(whitened, whitened, stride_);
        means_[i] = std::sqrt(priors_[i]) * quality;
        determination_[i] = std::min(share, T(1));
        ratios_[i] = share > 0 ? quality * quality / share : 0;
      }
    }
  }

  static T gain(T ratio) { return (ratio - 1 - std::log(ratio)) / 2; }
  bool irrelevant(Index i) const { return ratios_[i] <= 1 - determination_[i]; }

  // Whether no one variance could raise the log evidence by the tolerance. It also plans the next noise,
  // and which pruned atom returns.
  bool is_stationary() {
    const T tolerance = *task_.tolerance[signal_->item] * size_;
    determined_ = std::accumulate(determination_.data(), determination_ + live_, T(0));
    returning_ = -1;
    if (task_.learns_noise && !(plan_noise() <= tolerance)) return false;
    for (Index i = 0; i < live_; ++i) {
      const T share = determination_[i], ratio = ratios_[i];
      if (!((irrelevant(i) ? (-ratio * share / (1 - share) - std::log1p(-share)) / 2 : gain(ratio)) <= tolerance))
        return false;
    }
    T highest = 1;
    for (Index first = 0; first < dead_; first += kRows) {
      const Index count = std::min(kRows, dead_ - first);
      for (Index i = 0; i < count; ++i) compact_atom(pruned_[first + i], scaled_ + i * stride_);
      first_.template whiten<kRows>(scaled_, block_);
      if (ill_conditioned_) second_.template whiten<kRows>(block_, scaled_);
      for (Index i = 0; i < count; ++i) {
        const T* whitened = (ill_conditioned_ ? scaled_ : block_) + i * stride_;
        const T precision = dot(whitened, whitened, stride_),
                ratio = square(dot(whitened, white_.data(), stride_)) / precision;
        if (ratio > highest) highest = ratio, returning_ = first + i, returning_prior_ = (ratio - 1) / precision;
      }
    }
    return gain(highest) <= tolerance;
  }

  // Sets `next_noise_`, and returns how far the log evidence could rise by changing the noise.
  T plan_noise() {
    find_residual();
    const T misfit = dot(residual_.data(), residual_.data(), stride_);
    const T freedom = std::max(size_ - determined_, T(1e-3));
    const T least = 3 * determined_ > size_ ? std::min(least_noise_, noise_) : 0,
            best = std::max(misfit / freedom, least);
    next_noise_ = task_.fixed_point ? best : std::max((misfit + effective_noise_ * determined_) / size_, least);
    return best <= effective_noise_ && noise_ < effective_noise_ ? 0 : freedom * gain(best / effective_noise_);
  }

  void update() {
    if (task_.learns_noise) noise_ = next_noise_;
    T largest = 0;
    for (Index i = 0; i < live_; ++i) largest = std::max(largest, priors_[i]);
    const T small = *task_.prune[signal_->item] * largest, weak = kWeaklyDetermined * determined_ / live_;
    Index kept = 0;
    for (Index i = 0; i < live_; ++i) {
      const T factor = task_.fixed_point ? ratios_[i] : 1 + determination_[i] * (ratios_[i] - 1);
      const T prior = factor * priors_[i], share = factor * determination_[i];
      if ((prior < small && share < weak && irrelevant(i)) || !(share > square(kEpsilon<T>))) {
        pruned_[dead_++] = atoms_[i];
        continue;
      }
      if (kept < i) std::copy_n(rows_ + i * stride_, stride_, rows_ + kept * stride_);
      atoms_[kept] = atoms_[i];
      priors_[kept++] = prior;
    }
    live_ = kept;
    if (returning_ < 0) return;
    admit(pruned_[returning_], returning_prior_);
    pruned_[returning_] = pruned_[--dead_];
  }

  const BayesTask<T>& task_;
  const Index limit_;
  Scratch<Index> atoms_, seen_;
  Scratch<T> rows_, scaled_;  // The live atoms; and each times its prior's deviation.
  Scratch<T> block_, entries_, white_, residual_;
  Whitener<T> first_, second_;
  Scratch<T> priors_, means_, determination_, ratios_;
  Scratch<Index> pruned_;
  const Signal<T>* signal_ = nullptr;
  Index size_ = 0, stride_ = 0, live_ = 0, dead_ = 0, steps_ = 0;  // `size_` entries are observed.
  Index returning_ = -1;                                           // A position in `pruned_`.
  T noise_ = 0, least_noise_ = 0, effective_noise_ = 0, next_noise_ = 0, determined_ = 0, returning_prior_ = 0;
  bool ill_conditioned_ = false, converged_ = false;
};

template <class T>
void run(const BayesTask<T>& task, Queue& queue) {
  Bayes<T> solvers[] = {task};
  for_each_signal(task, queue, solvers);
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(BayesTask)
