// A least-squares fit over a changing set of atoms.
//
// The chosen atoms are orthogonalised, and each direction is kept as its row of products with all
// the atoms. Adding an atom then updates every correlation without solving a system, and the rows
// at the chosen atoms' positions are the Cholesky factor that gives the coefficients at the end.
#pragma once

#include "signals.h"

JAXDICT_BEGIN_TARGET

// The thresholds are those of coders/omp/selection.py.
template <class T>
constexpr T kMinPivot = 64 * kEpsilon<T>;  // Squared distance from the span, below which an atom is in it.
template <class T>
constexpr T kSafePivot = sizeof(T) == 4 ? 0.08 : 4e-6;  // Above this, it is surely outside.

template <class T>
inline bool above_noise(T correlation, T energy) {
  return correlation * correlation > 64 * kEpsilon<T> * kEpsilon<T> * energy;
}

template <class T>
class Support {
 public:
  Support(Index capacity, Index width)
      : width_(width), stride_(width + 64 / sizeof(T)),  // The extra line keeps rows in different cache sets.
        rows_(capacity * stride_), atoms_(capacity), projections_(capacity), inverse_pivots_(capacity),
        overlaps_(capacity) {}

  void start(const Signal<T>& signal) {
    signal_ = &signal;
    size_ = 0;
  }

  Index size() const { return size_; }
  Index* atoms() const { return atoms_; }
  const T* row(Index i) const { return rows_ + i * stride_; }

  // The squared distance of an atom from the span. Call this before `add`.
  T pivot(Index atom, T squared_norm = 1) {
    T distance = squared_norm;
    for (Index i = 0; i < size_; ++i) {
      overlaps_[i] = row(i)[atom];
      distance -= overlaps_[i] * overlaps_[i];
    }
    return distance;
  }

  // The combination of the chosen atoms that is nearest to the one last given to `pivot`.
  void nearest(T* out) const {
    std::copy_n(overlaps_.data(), size_, out);
    back_substitute(out);
  }

  // Whether that pivot is more than its own rounding error, which grows with the combination.
  bool independent(T pivot, T* scratch) const {
    if (pivot > kSafePivot<T>) return true;
    nearest(scratch);
    return pivot > kMinPivot<T> + 8 * kEpsilon<T> * dot(scratch, scratch, size_);
  }

  // Adds an atom and lowers its correlation by `excess`. Each vector of new correlations goes to
  // `ranking` while still in a register. Returns the fall in the squared residual.
  template <class Ranking>
  T add(Index atom, const T* gram_row, T pivot, T excess, Ranking& ranking) {
    constexpr Index kBlock = std::min<Index>(8, kPanel / kLanes<T>);  // Enough sums to hide their latency.
    const Index size = size_, stride = stride_, width = width_;
    const T inverse_pivot = 1 / std::sqrt(pivot), projection = excess * inverse_pivot;
    const T* overlaps = overlaps_;
    T *rows = rows_, *correlations = signal_->correlations;
    Ranking local = ranking;
    for (Index first = 0; first < width; first += kBlock * kLanes<T>) {
      Vector<T> block[kBlock];
      for (Index v = 0; v < kBlock; ++v) block[v] = load(gram_row + first + v * kLanes<T>);
      T* entries = rows + first;
      for (Index i = 0; i < size; ++i, entries += stride) {
        for (Index v = 0; v < kBlock; ++v) block[v] -= overlaps[i] * load(entries + v * kLanes<T>);
      }
      for (Index v = 0; v < kBlock; ++v) {
        const Index k = first + v * kLanes<T>;
        const Vector<T> direction = block[v] * inverse_pivot;
        const Vector<T> lowered = load(correlations + k) - projection * direction;
        store(entries + v * kLanes<T>, direction);
        store(correlations + k, lowered);
        local.offer(k, lowered, direction);
      }
    }
    ranking = local;
    rows[size * stride + atom] = pivot * inverse_pivot;
    return add_last(atom, pivot, excess);
  }

  // As `add`, but without the work on correlations and rows: only `coefficients` may follow.
  T add_last(Index atom, T pivot, T excess) {
    const T inverse_pivot = 1 / std::sqrt(pivot), projection = excess * inverse_pivot;
    atoms_[size_] = atom;
    projections_[size_] = projection;
    inverse_pivots_[size_++] = inverse_pivot;
    return projection * projection;
  }

  // Rotates the atom at `position` out to the last direction and drops that, leaving it in
  // `row(size())`. Returns the rise in the squared residual.
  T remove(Index position) {
    --size_;
    for (Index i = position; i < size_; ++i) {
      const Index atom = atoms_[i] = atoms_[i + 1];
      T *upper = rows_ + i * stride_, *lower = upper + stride_;
      inverse_pivots_[i] = 1 / std::sqrt(upper[atom] * upper[atom] + lower[atom] * lower[atom]);
      const T cosine = upper[atom] * inverse_pivots_[i], sine = lower[atom] * inverse_pivots_[i];
      for (Index k = 0, width = width_; k < width; k += kLanes<T>) {
        const Vector<T> a = load(upper + k), b = load(lower + k);
        store(upper + k, cosine * a + sine * b);
        store(lower + k, cosine * b - sine * a);
      }
      const T a = projections_[i], b = projections_[i + 1];
      projections_[i] = cosine * a + sine * b;
      projections_[i + 1] = cosine * b - sine * a;
    }
    add_scaled(signal_->correlations, projections_[size_], row(size_), width_);
    return projections_[size_] * projections_[size_];
  }

  // Lowers a chosen atom's correlation by `excess`, leaving those of the atoms chosen before it.
  void lower(Index position, T excess) {
    const T projection = excess * inverse_pivots_[position];
    projections_[position] += projection;
    add_scaled(signal_->correlations, -projection, row(position), width_);
  }

  // Lawson and Hanson's inner step: moves `values` toward the fit until one of them would change
  // its sign, and returns that one's position, or -1. Without `signs`, all are positive.
  Index walk(T* values, const T* signs, T* fitted) const {
    coefficients(fitted);
    T step = 1;
    Index blocking = -1;
    for (Index i = 0; i < size_; ++i) {
      if (!(fitted[i] * (signs ? signs[i] : 1) < 0)) continue;
      const T reach = std::max(values[i] / (values[i] - fitted[i]), T(0));
      if (blocking < 0 || reach < step) step = reach, blocking = i;
    }
    for (Index i = 0; i < size_; ++i) values[i] = blocking < 0 ? fitted[i] : values[i] + step * (fitted[i] - values[i]);
    return blocking;
  }

  void coefficients(T* out) const {
    std::copy_n(projections_.data(), size_, out);
    back_substitute(out);
  }

  // Solves the normal equations of the support, in place.
  void solve(T* right) const {
    for (Index k = 0; k < size_; ++k) right[k] = (right[k] - known_part(right, k)) * inverse_pivots_[k];
    back_substitute(right);
  }

  // How far errors of 1 in the correlations can move the fit, by LINPACK's estimate.
  T condition(T* scratch) const {
    for (Index k = 0; k < size_; ++k) {
      const T known = known_part(scratch, k);
      scratch[k] = -(known + std::copysign(T(1), known)) * inverse_pivots_[k];
    }
    return std::sqrt(dot(scratch, scratch, size_));
  }

 private:
  // In forward substitution, what the first `k` unknowns add to the next equation.
  T known_part(const T* values, Index k) const {
    const T* column = rows_ + atoms_[k];
    T total = 0;
    for (Index i = 0; i < k; ++i) total += column[i * stride_] * values[i];
    return total;
  }

  void back_substitute(T* values) const {
    for (Index k = size_; k-- > 0;) {
      const T value = values[k] *= inverse_pivots_[k];
      const T* column = rows_ + atoms_[k];
      for (Index i = 0; i < k; ++i) values[i] -= column[i * stride_] * value;
    }
  }

  const Index width_, stride_;
  Scratch<T> rows_;
  Scratch<Index> atoms_;
  Scratch<T> projections_, inverse_pivots_, overlaps_;
  const Signal<T>* signal_ = nullptr;
  Index size_ = 0;
};

JAXDICT_END_TARGET
