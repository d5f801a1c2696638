// The inverse Cholesky factor of a covariance, for Bayesian coding.
#pragma once

#include "simd.h"

JAXDICT_BEGIN_TARGET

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

constexpr Index kRows = 6;  // Rows that are multiplied at once.

// U⁻¹, where the covariance is UᵀU. Rows of `size` entries are padded with zeros to whole vectors.
template <class T>
class Whitener {
 public:
  explicit Whitener(Index limit)
      : covariance_((limit + kRows) * limit), factor_(2 * limit * limit), inverse_(limit * limit), spare_(2 * limit) {}

  // For the covariance `rowsᵀ rows + noise I`. With no noise, the diagonal is raised by its rounding error.
  // There must be room for kRows more rows.
  void factorise(T* rows, Index count, Index size, T noise) {
    size_ = size;
    stride_ = round_up(size, kLanes<T>);
    std::fill_n(rows + count * stride_, kRows * stride_, T(0));
    for (Index f = 0; f < size_; f += kRows) {
      const Index first = f / kLanes<T> * kLanes<T>;  // The upper triangle is enough.
      multiply<kRows, kVectors>({rows + f, 1, stride_}, rows + first, count, stride_ - first, stride_,
                                covariance_ + f * stride_ + first);
    }
    // Cholesky's elimination on [C | I] leaves [U | U⁻ᵀ].
    const Index wide = 2 * stride_;
    std::fill_n(factor_.data(), size_ * wide, T(0));
    std::fill_n(inverse_.data(), size_ * stride_, T(0));
    for (Index f = 0; f < size_; ++f) {
      const Index first = f / kLanes<T> * kLanes<T>, end = first + stride_ + kLanes<T>;
      T* row = factor_ + f * wide;
      multiply<1, 5>({factor_ + f, 0, wide}, factor_ + first, f, end - first, wide, spare_ + first);
      std::copy(covariance_ + f * stride_ + first, covariance_ + (f + 1) * stride_, row + first);
      const T raised = noise > 0 ? noise : 4 * kEpsilon<T> * std::sqrt(T(size_)) * row[f];
      const T inverse = 1 / std::sqrt(std::max(row[f] - spare_[f], T(0)) + raised);
      for (Index k = first; k < end; k += kLanes<T>) store(row + k, inverse * (load(row + k) - load(spare_ + k)));
      row[stride_ + f] = inverse;
      for (Index i = 0; i <= f; ++i) inverse_[i * stride_ + f] = row[stride_ + i];
    }
  }

  // out = rows U⁻¹
  template <Index Rows>
  void whiten(const T* rows, T* out) const {
    for (Index f = 0; f < stride_; f += 2 * kLanes<T>) {  // The inverse is upper triangular.
      const Index end = std::min(f + 2 * kLanes<T>, stride_);
      multiply<Rows, 2>({rows, stride_, 1}, inverse_ + f, std::min(end, size_), end - f, stride_, out + f);
    }
  }

  // row = row U⁻ᵀ. Each entry needs only those from itself on.
  void apply_transposed(T* row) const {
    for (Index f = 0; f < size_; ++f) row[f] = dot(inverse_ + f * stride_, row, stride_);
  }

  void write_rows(T factor, T* out) const {
    for (Index k = 0; k < size_ * stride_; ++k) out[k] = factor * inverse_[k];
  }

  T log_determinant() const {
    T total = 0;
    for (Index f = 0; f < size_; ++f) total -= 2 * std::log(inverse_[f * stride_ + f]);
    return total;
  }

 private:
  static constexpr Index kVectors = kRegisters == 32 ? 4 : 2;

  Scratch<T> covariance_, factor_, inverse_, spare_;
  Index size_ = 0, stride_ = 0;
};

JAXDICT_END_TARGET
