// A copy of a part of one signal's residual, small enough to stay in the cache, and the atoms laid out to match it.
#pragma once

#include "coefficients.h"

JAXDICT_BEGIN_TARGET

// An atom is a list of rows along the last axis. Zeros pad each to whole vectors, so a vector may pass a row's end.
template <class T>
class Patch {
 public:
  // `capacity` is the largest part that it has to hold.
  Patch(const ConvShape& shape, const Point& capacity)
      : shape_(shape),
        width_(round_up(shape.support[2], kLanes<T>)),
        strides_(strides_of({capacity[0], capacity[1], (round_up(capacity[2], kLanes<T>) + kLanes<T>) | kLanes<T>})),
        channel_stride_(capacity[0] * strides_[0]),
        residual_(shape.channels * channel_stride_ + 2 * kLanes<T>),
        magnitudes_(residual_.size()),
        mask_(residual_.size()) {
    for (Index channel = 0; channel < shape.channels; ++channel) {
      const Index first = channel * channel_stride_;
      Box{{}, shape.support}.for_rows([&](Point row) { rows_.push_back(first + dot(row, strides_)); });
    }
    atom_stride_ = rows_.size() * width_;
    atoms_.emplace(shape.atoms * atom_stride_);
  }

  void set_atoms(const T* atoms) {
    if (std::exchange(source_, atoms) == atoms) return;
    const Index length = shape_.support[2];
    for (Index row = 0; row < shape_.atoms * Index(rows_.size()); ++row) {
      std::fill_n(std::copy_n(atoms + row * length, length, *atoms_ + row * width_), width_ - length, T(0));
    }
  }

  // Places the patch on some entries of a signal, with that signal's mask, which may be null.
  void place(const Box& entries, const std::uint8_t* mask) {
    entries_ = entries;
    masked_ = false;
    if (!mask) return;
    for_rows([&](Index from, Index to, Index length) {
      std::copy_n(mask + from, length, &mask_[to]);
      masked_ = masked_ || std::memchr(mask + from, 0, length);
    });
  }

  // Starts the residual from a signal, which is 0 where it is missing.
  void load_signal(const T* signal) {
    for_rows([&](Index from, Index to, Index length) {
      std::copy_n(signal + from, length, &residual_[to]);
      for (Index i = 0; i < length; ++i) magnitudes_[to + i] = std::abs(signal[from + i]);
    });
  }

  void clear() { std::fill(residual_.begin(), residual_.end(), T(0)); }

  Index offset(const Point& position) const { return dot(position - entries_.low, strides_); }
  bool masked() const { return masked_; }
  const T* residual() const { return residual_.data(); }
  const std::vector<Index>& rows() const { return rows_; }
  const T* atom_row(Index atom, Index row) const { return *atoms_ + atom * atom_stride_ + row * width_; }
  Index atom_size() const { return atom_stride_; }

  T correlation(Index atom, Index offset) const {
    const T* residual = residual_.data() + offset;
    return sum(atom, [=](Vector<T> entries, Index at) { return entries * load(residual + at); });
  }

  void subtract(Index atom, Index offset, T value) {
    T* residual = residual_.data() + offset;
    const T* mask = mask_.data() + offset;
    if (masked_) {
      each(atom, [=](Vector<T> d, Index at) {
        store(residual + at, load(residual + at) - value * d * load(mask + at));
      });
    } else {
      each(atom, [=](Vector<T> d, Index at) { store(residual + at, load(residual + at) - value * d); });
    }
  }

  // `subtract`, for a term of the code. The sizes of the terms set the residual's rounding error.
  void subtract_term(Index atom, Index offset, T value) {
    subtract(atom, offset, value);
    T* sizes = magnitudes_.data() + offset;
    each(atom, [=](Vector<T> d, Index at) { store(sizes + at, load(sizes + at) + magnitude(value * d)); });
  }

  // The correlation that an atom would have if no two of those terms cancelled.
  T magnitude_at(Index atom, Index offset) const {
    const T* sizes = magnitudes_.data() + offset;
    const T* mask = mask_.data() + offset;
    if (!masked_) return sum(atom, [=](Vector<T> d, Index at) { return magnitude(d) * load(sizes + at); });
    return sum(atom, [=](Vector<T> d, Index at) { return magnitude(d) * load(sizes + at) * load(mask + at); });
  }

  // Of a unit atom's observed entries.
  T squared_norm(Index atom, Index offset) const {
    const T* mask = mask_.data() + offset;
    return masked_ ? sum(atom, [=](Vector<T> d, Index at) { return d * d * load(mask + at); }) : 1;
  }

  // The product of two placed atoms, over the observed entries. Unrounded, these make a positive semi-definite matrix.
  double product(const Coefficient<T>& a, const Coefficient<T>& b) const {
    const Point& support = shape_.support;
    const Box shared = Box{a.position, a.position + support}.within({b.position, b.position + support});
    if (shared.empty()) return 0;
    const Index length = shared.size()[2];
    const Point strides = strides_of({support[0], support[1], width_});
    Vector<double> sums{};
    double rest = 0;
    for (Index channel = 0; channel < shape_.channels; ++channel) {
      shared.for_rows([&](Point row) {
        const T* first = atom_row(a.atom, 0) + channel * support[0] * strides[0] + dot(row - a.position, strides);
        const T* second = atom_row(b.atom, 0) + channel * support[0] * strides[0] + dot(row - b.position, strides);
        const T* mask = mask_.data() + channel * channel_stride_ + offset(row);
        Index i = 0;
        for (; i + kLanes<double> <= length; i += kLanes<double>) {
          sums += (masked_ ? widened(first + i) * widened(mask + i) : widened(first + i)) * widened(second + i);
        }
        for (; i < length; ++i) rest += double(first[i]) * second[i] * (masked_ ? mask[i] : 1);
      });
    }
    return reduce<Sum>(sums) + rest;
  }

 private:
  static Vector<double> widened(const T* from) {
    typename VectorOf<T, kLanes<double> * sizeof(T)>::type narrow;
    std::memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, Vector<double>);
  }

  // Visits each row of the entries, with its offset in the signal and in the patch, and its length.
  template <class Function>
  void for_rows(Function visit) {
    for (Index channel = 0; channel < shape_.channels; ++channel) {
      entries_.for_rows([&](Point row) {
        const Index from = channel * volume(shape_.size) + dot(row, strides_of(shape_.size));
        visit(from, channel * channel_stride_ + offset(row), entries_.size()[2]);
      });
    }
  }

  // Visits each vector of an atom, with its offset from the atom's position.
  template <class Function>
  void each(Index atom, Function visit) const {
    const T* entries = atom_row(atom, 0);
    const Index width = width_;
    if (width == kLanes<T>) {
      for (const Index row : rows_) visit(load(entries), row), entries += kLanes<T>;
      return;
    }
    for (const Index row : rows_) {
      for (Index i = 0; i < width; i += kLanes<T>, entries += kLanes<T>) visit(load(entries), row + i);
    }
  }

  template <class Function>
  T sum(Index atom, Function term) const {
    Vector<T> sums{}, others{};  // They take turns, so that an addition does not wait for the one before.
    each(atom, [&](Vector<T> entries, Index at) {
      const Vector<T> added = sums + term(entries, at);
      sums = others;
      others = added;
    });
    return reduce<Sum>(sums + others);
  }

  const ConvShape shape_;
  const Index width_;
  const Point strides_;  // Rows are an odd number of vectors apart, so that they fall in different sets of the cache.
  const Index channel_stride_;
  std::vector<T> residual_, magnitudes_, mask_;
  std::vector<Index> rows_;  // From an atom's position to the start of each of its rows.
  Index atom_stride_;
  std::optional<Scratch<T>> atoms_;
  const T* source_ = nullptr;
  Box entries_{};
  bool masked_ = false;  // Whether any of the entries is missing.
};

JAXDICT_END_TARGET
