// A Cholesky factor that stores each row only from its first non-zero. Atoms in order of position overlap few others.
#pragma once

#include "../simd.h"

JAXDICT_BEGIN_TARGET

class BandedCholesky {
 public:
  void clear() {
    entries_.clear();
    rows_.clear();
  }

  // Adds a row whose entries start at column `first`, which must not fall from one row to the next.
  template <class Entry>
  void append(Index first, Entry entry, double least_pivot) {
    const Index i = rows_.size(), start = entries_.size();
    entries_.resize(start + i - first);
    double* own = entries_.data() + start;
    for (Index j = first; j < i; ++j) {
      const double* other = entries_.data() + rows_[j].start + (first - rows_[j].first);
      own[j - first] = (entry(j) - dot(own, other, j - first)) * rows_[j].inverse_pivot;
    }
    rows_.push_back({first, start, 1 / std::sqrt(std::max(entry(i) - dot(own, own, i - first), least_pivot))});
  }

  // In place. The entries of `right` before `from` are zero.
  void solve(double* right, Index from = 0) const {
    const Index size = rows_.size();
    for (Index i = from; i < size; ++i) {
      const Row& row = rows_[i];
      right[i] = (right[i] - dot(entries_.data() + row.start, right + row.first, i - row.first)) * row.inverse_pivot;
    }
    for (Index i = size; i-- > 0;) {
      const Row& row = rows_[i];
      right[i] *= row.inverse_pivot;
      add_scaled(right + row.first, -right[i], entries_.data() + row.start, i - row.first);
    }
  }

 private:
  struct Row {
    Index first, start;
    double inverse_pivot;
  };
  std::vector<double> entries_;
  std::vector<Row> rows_;
};

JAXDICT_END_TARGET
