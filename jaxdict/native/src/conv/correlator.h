// Correlates a patch's residual with every atom, at the positions of one cell.
#pragma once

#include "patch.h"
#include "tiling.h"

JAXDICT_BEGIN_TARGET

template <class T>
class Correlator {
 public:
  Correlator(const ConvShape& shape, const Point& cell)
      : shape_(shape),
        strides_(strides_of({cell[0], cell[1], round_up(cell[2], kLanes<T>)})),
        slots_(round_up(cell[0] * strides_[0], kRuns * kLanes<T>)),
        correlations_(round_up(shape.atoms, kAtoms) * slots_) {}

  // An atom's correlations are at `slot(position)` in its row.
  T* row(Index atom) { return correlations_ + atom * slots_; }
  Index slot(const Point& within_cell) const { return dot(within_cell, strides_); }
  Index slots() const { return slots_; }

  void correlate(const Patch<T>& patch, const Box& positions) {
    runs_.clear();
    positions.for_rows([&](Point start) {
      for (Index i = 0; i < positions.size()[2]; i += kLanes<T>) {
        runs_.push_back({patch.offset(start) + i, slot(start - positions.low) + i});
      }
    });
    runs_.resize(round_up(runs_.size(), kRuns), runs_.back());
    for (Index atom = 0; atom < shape_.atoms; atom += kAtoms) {
      for (std::size_t run = 0; run < runs_.size(); run += kRuns) correlate_block(patch, atom, &runs_[run]);
    }
  }

  // The same from the signal's own correlations, less each nearby term's row of the atoms' Gram matrix. That does not
  // take longer for more channels or longer atoms, but knows nothing of a mask.
  void look_up(const T* signal_correlations, const T* gram, Tiling<T>& tiling, const Point& cell) {
    const Box positions = tiling.positions(cell);
    const Point all = shape_.positions(), lags = shape_.lags(), reach = shape_.reach();
    for (Index atom = 0; atom < shape_.atoms; ++atom) {
      std::fill_n(row(atom), slots_, T(0));
      positions.for_rows([&](Point start) {
        const T* from = signal_correlations + atom * volume(all) + dot(start, strides_of(all));
        std::copy_n(from, positions.size()[2], row(atom) + slot(start - positions.low));
      });
    }
    tiling.with_neighbours(Box::around(cell)).for_points([&](Point place) {
      for (const Coefficient<T>& term : tiling[place].coefficients) {
        const Box reached = Box::around(term.position).grown(reach, reach), shared = reached.within(positions);
        for (Index atom = 0; atom < shape_.atoms && !shared.empty(); ++atom) {
          const T* products = gram + (term.atom * shape_.atoms + atom) * volume(lags);
          shared.for_rows([&](Point start) {
            const T* from = products + dot(start - reached.low, strides_of(lags));
            add_scaled(row(atom) + slot(start - positions.low), -term.value, from, shared.size()[2]);
          });
        }
      }
    });
  }

 private:
  static constexpr Index kAtoms = 4, kRuns = kRegisters / 8;  // Their sums fill half the registers.

  struct Run {  // A vector's worth of neighbouring positions.
    Index offset, slot;
  };

  void correlate_block(const Patch<T>& patch, Index first, const Run* runs) {
    Vector<T> sums[kAtoms][kRuns] = {};
    const Index length = shape_.support[2];
    for (std::size_t number = 0; number < patch.rows().size(); ++number) {
      const T* taps[kAtoms];
      const T* entries[kRuns];
      for (Index a = 0; a < kAtoms; ++a) taps[a] = patch.atom_row(std::min(first + a, shape_.atoms - 1), number);
      for (Index r = 0; r < kRuns; ++r) entries[r] = patch.residual() + patch.rows()[number] + runs[r].offset;
      for (Index i = 0; i < length; ++i) {
#pragma GCC unroll 4
        for (Index r = 0; r < kRuns; ++r) {
          const Vector<T> residual = load(entries[r] + i);
#pragma GCC unroll 4
          for (Index a = 0; a < kAtoms; ++a) sums[a][r] += taps[a][i] * residual;
        }
      }
    }
    for (Index a = 0; a < kAtoms; ++a) {
      for (Index r = 0; r < kRuns; ++r) store(row(first + a) + runs[r].slot, sums[a][r]);
    }
  }

  const ConvShape shape_;
  const Point strides_;
  const Index slots_;
  Scratch<T> correlations_;
  std::vector<Run> runs_;
};

JAXDICT_END_TARGET
