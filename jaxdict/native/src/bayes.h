// Sparse Bayesian learning, as in coders/evidence.py, on just the observed entries and the live atoms.

// A matrix read through strides, so that a transpose costs nothing.
template <class T>
struct Strided {
  const T* data;
  Index row_stride, column_stride;
};

// out = left (Rows × inner) times right (inner × columns), for `columns` in whole vectors.
template <Index Rows, Index Vectors, class T>
void multiply(Strided<T> left, const T* right, Index inner, Index columns, Index stride, T* out) {
  for (; columns >= Vectors * kLanes<T>; columns -= Vectors * kLanes<T>) {
    Vector<T> sums[Rows][Vectors] = {};
    for (Index i = 0; i < inner; ++i) {
      for (Index row = 0; row < Rows; ++row) {
        const T factor = left.data[row * left.row_stride + i * left.column_stride];
        for (Index v = 0; v < Vectors; ++v) sums[row][v] += factor * load(right + i * stride + v * kLanes<T>);
      }
    }
    for (Index row = 0; row < Rows; ++row) {
      for (Index v = 0; v < Vectors; ++v) store(out + row * stride + v * kLanes<T>, sums[row][v]);
    }
    right += Vectors * kLanes<T>, out += Vectors * kLanes<T>;
  }
  if constexpr (Vectors > 1) multiply<Rows, Vectors - 1>(left, right, inner, columns, stride, out);
}

template <class T>
class Bayes {
 public:
  Bayes(const BayesTask<T>& task)
      : task_(task), limit_(round_up(task.features, kLanes<T>)), atoms_(task.atoms), seen_(limit_),
        rows_(task.atoms * limit_), scaled_((task.atoms + kRows) * limit_), covariance_((limit_ + kRows) * limit_),
        factor_(2 * limit_ * limit_), whitener_(limit_ * limit_), block_(kRows * limit_), entries_(limit_),
        white_(limit_), spare_(2 * limit_), priors_(task.atoms), means_(task.atoms), shares_(task.atoms) {}

  // `start` and `step` return whether another step should follow.
  bool start(const Signal<T>& signal) {
    signal_ = &signal;
    size_ = live_ = steps_ = 0;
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
      if (!(prior > 0)) continue;
      compact(signal.unit + k * task_.features, signal.stretch ? signal.stretch[k] : 1, rows_ + live_ * stride_);
      atoms_[live_] = k, priors_[live_] = prior, means_[live_] = 0;
      ++live_;
    }
    const T power = signal.energy / std::max<Index>(size_, 1);
    noise_ = task_.learns_noise ? power / 10 : square(*task_.noise_std[signal.item] / signal.scale);
    least_noise_ = visible >= size_ ? square(*task_.min_noise[signal.item]) * power : 0;
    if (task_.learns_noise) noise_ = std::max(noise_, least_noise_);
    converged_ = infer();
    return !converged_ && task_.steps > 0;
  }

  bool step() {
    update();
    converged_ = infer();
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
      variance[k] = prior[k] * std::max(1 - shares_[i], T(0));
    }
    T cost = dot(white_.data(), white_.data(), stride_) + size_ * (std::log(T(2 * M_PI)) + 2 * std::log(signal.scale));
    for (Index f = 0; f < size_; ++f) cost -= 2 * std::log(whitener_[f * stride_ + f]);
    *task_.log_evidence[signal.item] = -cost / 2;
    *task_.noise[signal.item] = std::sqrt(noise_) * signal.scale;
    *task_.status[signal.item] = !finite ? kNonFinite : converged_ ? kOk : kNotConverged;
  }

 private:
  static constexpr Index kRows = 6, kVectors = kRegisters == 32 ? 4 : 2;

  static T square(T value) { return value * value; }
  T unit_of(Index atom) const { return signal_->inverse_norm(atom) * signal_->scale; }

  void compact(const T* from, T factor, T* to) const {
    for (Index f = 0, size = size_; f < size; ++f) to[f] = factor * from[size == task_.features ? f : seen_[f]];
    std::fill(to + size_, to + stride_, T(0));
  }

  // The posterior under the present priors. Returns whether the means have stopped moving.
  bool infer() {
    T total = 0;
    for (Index i = 0; i < live_; ++i) {
      const T deviation = std::sqrt(priors_[i]);
      total += priors_[i];
      for (Index f = 0; f < stride_; f += kLanes<T>) store(scaled_ + i * stride_ + f, deviation * load(rows_ + i * stride_ + f));
    }
    std::fill_n(scaled_ + live_ * stride_, kRows * stride_, T(0));
    jitter_ = std::max(noise_, 4 * kEpsilon<T> * (total + signal_->energy));
    if (!(jitter_ > 0)) jitter_ = 1;
    for (Index f = 0; f < size_; f += kRows) {
      const Index first = f / kLanes<T> * kLanes<T>;  // The upper triangle is enough.
      multiply<kRows, kVectors>({scaled_ + f, 1, stride_}, scaled_ + first, live_, stride_ - first, stride_,
                                covariance_ + f * stride_ + first);
    }
    factorise();
    multiply<1, kVectors>({entries_, 0, 1}, whitener_.data(), size_, stride_, stride_, white_.data());

    T change = 0, peak = 0;
    for (Index first = 0; first < live_; first += kRows) {
      for (Index f = 0; f < stride_; f += 2 * kLanes<T>) {  // The whitener is upper triangular.
        const Index end = std::min(f + 2 * kLanes<T>, stride_);
        multiply<kRows, 2>({scaled_ + first * stride_, stride_, 1}, whitener_ + f, std::min(end, size_), end - f, stride_, block_ + f);
      }
      for (Index i = first; i < std::min(first + kRows, live_); ++i) {
        const T* whitened = block_ + (i - first) * stride_;
        const T mean = std::sqrt(priors_[i]) * dot(whitened, white_.data(), stride_);
        change = std::max(change, std::abs(mean - means_[i]));
        peak = std::max(peak, std::abs(mean));
        means_[i] = mean;
        shares_[i] = dot(whitened, whitened, stride_);
      }
    }
    return change <= *task_.tolerance[signal_->item] * peak;
  }

  // Cholesky's elimination on [C | I] leaves [U | U⁻ᵀ], where C = UᵀU. The whitener is U⁻¹.
  void factorise() {
    const Index wide = 2 * stride_;
    std::fill_n(factor_.data(), size_ * wide, T(0));
    std::fill_n(whitener_.data(), size_ * stride_, T(0));
    for (Index f = 0; f < size_; ++f) {
      const Index first = f / kLanes<T> * kLanes<T>, end = first + stride_ + kLanes<T>;
      T* row = factor_ + f * wide;
      multiply<1, 5>({factor_ + f, 0, wide}, factor_ + first, f, end - first, wide, spare_ + first);
      std::copy(covariance_ + f * stride_ + first, covariance_ + (f + 1) * stride_, row + first);
      const T inverse = 1 / std::sqrt(std::max(row[f] - spare_[f], T(0)) + jitter_);
      for (Index k = first; k < end; k += kLanes<T>) store(row + k, inverse * (load(row + k) - load(spare_ + k)));
      row[stride_ + f] = inverse;
      for (Index i = 0; i <= f; ++i) whitener_[i * stride_ + f] = row[stride_ + i];
    }
  }

  void update() {
    T determined = 0, largest = 0;
    for (Index i = 0; i < live_; ++i) determined += shares_[i], largest = std::max(largest, priors_[i]);
    if (task_.learns_noise) {
      T misfit = 0;  // The residual is the noise variance times C⁻¹x.
      for (Index f = 0; f < size_; ++f) misfit += square(jitter_ * dot(whitener_ + f * stride_, white_.data(), stride_));
      const T freedom = std::max(size_ - determined, T(1e-3));
      noise_ = std::max(task_.fixed_point ? misfit / freedom : (misfit + jitter_ * determined) / size_, least_noise_);
    }
    const T threshold = *task_.prune[signal_->item] * largest;
    Index kept = 0;
    for (Index i = 0; i < live_; ++i) {
      const T prior = priors_[i], share = shares_[i], power = square(means_[i]);
      const T variance = prior * std::max(1 - share, T(0)), next = task_.fixed_point ? power / share : power + variance;
      if ((next < threshold && power <= share * variance) || !(next > square(kEpsilon<T>) * largest)) continue;
      if (kept < i) std::copy_n(rows_ + i * stride_, stride_, rows_ + kept * stride_);
      atoms_[kept] = atoms_[i], means_[kept] = means_[i], priors_[kept] = next;
      ++kept;
    }
    live_ = kept;
  }

  const BayesTask<T>& task_;
  const Index limit_;
  Scratch<Index> atoms_, seen_;
  Scratch<T> rows_, scaled_;  // The live atoms; and each times its prior's deviation.
  Scratch<T> covariance_, factor_, whitener_, block_, entries_, white_, spare_;
  Scratch<T> priors_, means_, shares_;  // A share, γ s, is how far the signal determines a coefficient.
  const Signal<T>* signal_ = nullptr;
  Index size_ = 0, stride_ = 0, live_ = 0, steps_ = 0;  // `size_` entries are observed.
  T noise_ = 0, least_noise_ = 0, jitter_ = 0;          // `jitter_` is `noise_`, kept above rounding.
  bool converged_ = false;
};

template <class T>
void run(const BayesTask<T>& task, Queue& queue) {
  Bayes<T> solvers[] = {task};
  for_each_signal(task, queue, solvers);
}
