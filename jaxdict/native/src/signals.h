// Turns a signal and its mask into a problem over unit atoms: correlations, and Gram rows on demand.
#pragma once

#include "simd.h"

JAXDICT_BEGIN_TARGET

// out (rows × width) = left (rows × features) times the transposed atoms, or times their squares.
// `rows` is rounded up to whole tiles, which all use a strip of a panel while it is in the cache.
template <Index Tile, bool Squared = false, class T>
void multiply_panels(const T* left, Index rows, const T* panels, Index features, Index width, T* out) {
  constexpr Index kColumns = Tile == 1 || kRegisters == 32 ? 4 : 2, kStep = kColumns * kLanes<T>;
  for (Index first = 0; first < width; first += kStep) {
    for (Index top = 0; top < rows; top += Tile) {
      const T* panel = panels + first / kPanel * features * kPanel + first % kPanel;
      const T* tile = left + top * features;
      Vector<T> sums[Tile][kColumns] = {};
      for (Index feature = 0; feature < features; ++feature, panel += kPanel) {
        Vector<T> entries[kColumns];  // Holding these, and not the rows' entries, leaves registers for every sum.
        for (Index column = 0; column < kColumns; ++column) {
          entries[column] = load(panel + column * kLanes<T>);
          if (Squared) entries[column] *= entries[column];
        }
        for (Index row = 0; row < Tile; ++row) {
          const T factor = tile[row * features + feature];
          for (Index column = 0; column < kColumns; ++column) sums[row][column] += factor * entries[column];
        }
      }
      for (Index row = 0; row < Tile; ++row) {
        for (Index column = 0; column < kColumns; ++column) {
          store(out + (top + row) * width + first + column * kLanes<T>, sums[row][column]);
        }
      }
    }
  }
}

// One signal. Under a mask, "the atoms" are the masked atoms brought back to unit norm.
template <class T>
struct Signal {
  Index item, atoms, features, width;
  bool finite;
  T scale;            // The caller's signal is `scale` times `entries`.
  T energy;           // The squared norm of `entries`.
  const T* entries;   // 0 where missing, and everywhere if not finite.
  const T* observed;  // 1 or 0 for each feature; null without a mask.
  const T* mask_factors;  // What brings each masked atom to unit norm; null without a mask.
  T* correlations;
  const T *unit, *panels, *gram, *inverse_norms;
  bool* gram_ready = nullptr;  // If the rows of `gram` are filled in on first use, which of them are.
  T *feature_scratch, *row_scratch;

  // What turns a coefficient of a unit atom into one of the caller's, but for `scale`.
  T inverse_norm(Index atom) const { return inverse_norms[atom] * (mask_factors ? mask_factors[atom] : 1); }

  // Products of every atom with `vector`, which must be 0 where the signal is missing.
  void correlate(const T* vector, T* out) const {
    multiply_panels<1>(vector, 1, panels, features, width, out);
    for (Index k = 0; mask_factors && k < width; ++k) out[k] *= mask_factors[k];
  }

  const T* gram_row(Index atom) const {
    if (gram && (!gram_ready || gram_ready[atom])) return gram + atom * width;
    for (Index f = 0; f < features; ++f) {
      feature_scratch[f] = unit[atom * features + f] * (observed ? observed[f] * mask_factors[atom] : 1);
    }
    T* row = gram ? const_cast<T*>(gram) + atom * width : row_scratch;
    correlate(feature_scratch, row);
    if (gram) gram_ready[atom] = true;
    return row;
  }

  // The residual, computed afresh; it lasts until the next call of this or of `gram_row`.
  const T* residual(const Index* chosen, const T* coefficients, Index count) const {
    std::copy_n(entries, features, feature_scratch);
    for (Index i = 0; i < count; ++i) {
      const T factor = -coefficients[i] * (mask_factors ? mask_factors[chosen[i]] : 1);
      add_scaled(feature_scratch, factor, unit + chosen[i] * features, features);
    }
    for (Index f = 0; observed && f < features; ++f) feature_scratch[f] *= observed[f];
    return feature_scratch;
  }
};

// Brings extreme signals near unit size, so that their squares neither overflow nor vanish.
template <class T>
void measure(Signal<T>& signal, T* entries) {
  const Index features = signal.features;
  signal.finite = true;
  signal.scale = 1;
  signal.energy = dot(entries, entries, features);
  if (signal.energy > T(1e-12) && signal.energy < T(1e12)) return;
  T peak = 0;
  signal.finite = !std::isnan(signal.energy);
  for (Index f = 0; signal.finite && f < features; ++f) peak = larger(peak, std::abs(entries[f]));
  signal.finite &= std::isfinite(peak);
  if (!signal.finite || peak == 0) {
    std::fill_n(entries, features, T(0));
    signal.energy = 0;
    return;
  }
  signal.scale = std::ldexp(T(1), std::ilogb(peak));
  for (Index f = 0; f < features; ++f) entries[f] /= signal.scale;
  signal.energy = dot(entries, entries, features);
}

// Takes signals through `start`, `step` and `finish` several at a time. Each step ends in a long
// chain of dependent instructions, which the processor overlaps with another signal's step.
template <class T, class Solver, Index Count>
void solve_in_turns(Solver (&solvers)[Count], const Signal<T>* signals, Index count) {
  bool running[Count] = {}, any = true;
  for (Index i = 0; i < count; ++i) running[i] = solvers[i].start(signals[i]);
  while (std::exchange(any, false)) {
    for (Index i = 0; i < count; ++i) any |= running[i] = running[i] && solvers[i].step();
  }
  for (Index i = 0; i < count; ++i) solvers[i].finish();
}

// A quicker method for the signals from `item` to `end`. It returns the first that it has not solved.
using Shortcut = std::function<Index(Index item, Index end)>;

// Solves each signal that this thread takes from the queue.
template <class T, class Solver, Index Count>
void for_each_signal(const CodingTask<T>& task, Queue& queue, Solver (&solvers)[Count], const Shortcut& shortcut = {}) {
  const Index features = task.features, width = task.width;
  Scratch<T> entries(kGroup * features), observed(kGroup * features), feature_scratch(features);
  Scratch<T> correlations(kGroup * width), mask_factors(kGroup * width), row_scratch(width);
  std::fill_n(entries.data(), kGroup * features, T(0));
  std::fill_n(observed.data(), kGroup * features, T(0));
  Signal<T> group[kGroup];
  for (Index row = 0; row < kGroup; ++row) {
    Signal<T>& signal = group[row];
    signal.atoms = task.atoms;
    signal.features = features;
    signal.width = width;
    signal.entries = entries + row * features;
    signal.observed = task.mask ? observed + row * features : nullptr;
    signal.mask_factors = task.mask ? mask_factors + row * width : nullptr;
    signal.correlations = correlations + row * width;
    signal.feature_scratch = feature_scratch;
    signal.row_scratch = row_scratch;
  }

  for (Index item, end; queue.take(item, end);) {
    while ((item = shortcut ? shortcut(item, end) : item) < end) {
      const T* panels = task.panels[item];
      Index rows = 0;
      bool blank = true;  // As the rows that pad a batch are.
      for (; rows < kGroup && item < end && task.panels[item] == panels; ++rows, ++item) {
        Signal<T>& signal = group[rows];
        signal.item = item;
        signal.panels = panels;
        signal.unit = task.unit[item];
        signal.inverse_norms = task.inverse_norms[item];
        signal.gram = task.gram && !task.mask ? task.gram[item] : nullptr;
        T* copy = entries + rows * features;
        std::copy_n(task.signals[item], features, copy);
        if (task.mask) {
          const std::uint8_t* mask = task.mask[item];
          for (Index f = 0; f < features; ++f) observed[rows * features + f] = mask[f] ? 1 : 0;
          for (Index f = 0; f < features; ++f) copy[f] = mask[f] ? copy[f] : 0;
        }
        measure(signal, copy);
        blank &= signal.energy == 0;
      }
      if (blank) {
        std::fill_n(correlations.data(), rows * width, T(0));
      } else {
        multiply_panels<kTile>(entries.data(), rows, panels, features, width, correlations.data());
      }
      if (task.mask) {
        multiply_panels<kTile, true>(observed.data(), rows, panels, features, width, mask_factors.data());
        for (Index row = 0; task.allowed && row < rows; ++row) {
          const std::uint8_t* allowed = task.allowed[group[row].item];
          for (Index k = 0; k < task.atoms; ++k) mask_factors[row * width + k] *= T(allowed[k]);
        }
        for (Index k = 0; k < rows * width; ++k) {
          // What is left of an atom that lies in the missing entries is rounding error.
          const T squared_norm = mask_factors[k], least = std::numeric_limits<T>::min();
          mask_factors[k] = T(squared_norm > kEpsilon<T> * kEpsilon<T>) / std::sqrt(squared_norm + least);
          correlations[k] *= mask_factors[k];
        }
      }
      const Index together = width <= 512 ? Count : 1;  // Wider ones would push each other out of the cache.
      for (Index row = 0; row < rows; row += together)
        solve_in_turns(solvers, group + row, std::min(together, rows - row));
    }
  }
}

JAXDICT_END_TARGET
