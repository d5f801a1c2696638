// Solves the normal equations on each code's support, which is what the lasso's derivative needs.
// The Cholesky factor is in double precision, since the equations square the atoms' condition number.

#include "simd.h"

JAXDICT_BEGIN_TARGET

template <class T>
class SupportSolver {
 public:
  explicit SupportSolver(const SupportTask<T>& task) : task_(task), stride_(round_up(task.features, kLanes<double>)) {}

  void solve(Index item) {
    gather_support(item);
    const Index size = support_.size();
    const T* right = task_.right[item];
    for (Index i = 0; i < size; ++i) {
      const double* row = factor_row(i, *task_.l2[item]);
      solution_[i] = (right[support_[i]] - dot(row, solution_.data(), i)) * inverse_pivots_[i];
    }
    T* result = task_.solution[item];
    std::fill_n(result, task_.atoms, T(0));
    for (Index i = size; i-- > 0;) {
      const double value = solution_[i] * inverse_pivots_[i];
      add_scaled(solution_.data(), -value, factor_.data() + i * size, i);
      result[support_[i]] = T(value);
    }
  }

 private:
  // An atom whose squared distance from the span is under this share of its own is left out, and gets 0.
  static constexpr double kMinPivot = 16 * std::max<double>(kEpsilon<T> * kEpsilon<T>, kEpsilon<double>);

  void gather_support(Index item) {
    const std::uint8_t *used = task_.support[item], *mask = task_.mask ? task_.mask[item] : nullptr;
    const Index features = task_.features;
    support_.resize(task_.atoms);
    Index size = 0;
    for (Index k = 0; k < task_.atoms; ++k) {
      support_[size] = k;
      size += used[k] != 0;
    }
    support_.resize(size);
    if (Index(solution_.size()) < size) {
      atoms_.resize(size * stride_);
      factor_.resize(size * size);
      inverse_pivots_.resize(size);
      solution_.resize(size);
    }
    for (Index i = 0; i < size; ++i) {
      double* atom = atoms_.data() + i * stride_;
      std::copy_n(task_.dictionary[item] + support_[i] * features, features, atom);
      for (Index f = 0; mask && f < features; ++f) atom[f] = mask[f] ? atom[f] : 0;
    }
  }

  // Computes row `i` of the factor, left of its diagonal.
  const double* factor_row(Index i, double l2) {
    const Index size = support_.size();
    const double* atom = atoms_.data() + i * stride_;
    double* row = factor_.data() + i * size;
    for (Index j = 0; j <= i; ++j) row[j] = dot(atom, atoms_.data() + j * stride_, stride_);
    for (Index j = 0; j < i; ++j) row[j] = (row[j] - dot(row, factor_.data() + j * size, j)) * inverse_pivots_[j];
    const double diagonal = row[i] + l2, pivot = diagonal - dot(row, row, i);
    inverse_pivots_[i] = pivot > kMinPivot * diagonal ? 1 / std::sqrt(pivot) : 0;
    return row;
  }

  const SupportTask<T>& task_;
  const Index stride_;
  std::vector<Index> support_;
  std::vector<double> atoms_, factor_, inverse_pivots_, solution_;
};

template <class T>
void run(const SupportTask<T>& task, Queue& queue) {
  SupportSolver<T> solver(task);
  for (Index item, end; queue.take(item, end);) {
    for (; item < end; ++item) solver.solve(item);
  }
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(SupportTask)
