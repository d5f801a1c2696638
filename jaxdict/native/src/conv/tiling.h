// One signal's code, kept in cells, and the order in which threads visit tiles of those cells.
#pragma once

#include "coefficients.h"

JAXDICT_BEGIN_TARGET

constexpr Index kTileCells = 4;  // Along each axis.

// A cell is at least as wide as an atom, so a coefficient overlaps only those of the cells around its own.
inline Point cell_size(const ConvShape& shape) {
  const Point positions = shape.positions();
  const int sliding = (positions[0] > 1) + (positions[1] > 1) + (positions[2] > 1);
  const Index least = sliding <= 1 ? 512 : sliding == 2 ? 16 : 4;
  return for_axes([&](int axis) {
    const Index size = std::max(shape.support[axis], least);
    return std::min(axis == 2 ? round_up(size, 16) : size, positions[axis]);
  });
}

template <class T>
struct Cell {
  std::vector<Coefficient<T>> coefficients;
  std::atomic<bool> optimal{false};  // Checked since the last change nearby.
};

// Each round covers the cells that are not yet optimal with a grid of tiles, which shifts from round to round. A tile
// waits for the earlier ones that it touches, so the result does not depend on how many threads there are.
template <class T>
class Tiling {
 public:
  Tiling(const Point& positions, const Point& cell, Index max_sweeps)
      : positions_{{}, positions},
        cell_(cell),
        grid_{{}, for_axes([&](int axis) { return (positions[axis] + cell[axis] - 1) / cell[axis]; })},
        cells_(volume(grid_.high)),
        sweeps_left_(max_sweeps) {}

  const Box& grid() const { return grid_; }
  Cell<T>& operator[](const Point& cell) { return cells_[dot(cell, strides_of(grid_.high))]; }
  Box with_neighbours(const Box& cells) const { return cells.grown({1, 1, 1}, {1, 1, 1}).within(grid_); }
  Point cell_of(const Point& position) const {
    return for_axes([&](int axis) { return position[axis] / cell_[axis]; });
  }

  Box positions(const Box& cells) const {
    return Box{for_axes([&](int axis) { return cells.low[axis] * cell_[axis]; }),
               for_axes([&](int axis) { return cells.high[axis] * cell_[axis]; })}
        .within(positions_);
  }

  Box positions(const Point& cell) const { return positions(Box::around(cell)); }

  bool is_optimal(const Box& cells) {
    bool all = true;
    cells.for_points([&](Point cell) { all = all && (*this)[cell].optimal; });
    return all;
  }

  // Any number of threads may call this, at any time. `visit(tile, round, most sweeps)` returns the sweeps that it
  // took. One of the threads gets true, when all the visits have ended.
  template <class Visit>
  bool work(Visit visit) {
    std::unique_lock lock(mutex_);
    while (!ended_) {
      if (first_unfinished_ == tiles_.size() && !plan_round()) {
        ended_ = true;
        changed_.notify_all();
        return true;
      }
      const std::size_t next = next_free_tile();
      if (next == tiles_.size()) {
        changed_.wait(lock);
        continue;
      }
      const Box cells = tiles_[next].cells;
      const Index round = round_;
      // Boundaries move between rounds, so early visits are short. What is left later needs long ones.
      const Index limit = std::min<Index>(sweeps_left_, 25 + round * round / 16);
      tiles_[next].stage = kRunning;
      lock.unlock();
      Index sweeps = 0;
      try {
        sweeps = visit(cells, round, limit);
      } catch (...) {  // Or else the other threads would wait for this tile for ever.
        lock.lock();
        ended_ = true;
        changed_.notify_all();
        throw;
      }
      lock.lock();
      tiles_[next].stage = kFinished;
      sweeps_in_round_ = std::max(sweeps_in_round_, sweeps);
      while (first_unfinished_ < tiles_.size() && tiles_[first_unfinished_].stage == kFinished) ++first_unfinished_;
      changed_.notify_all();
    }
    return false;
  }

 private:
  enum Stage { kWaiting, kRunning, kFinished };
  struct Tile {
    Box cells;
    Stage stage;
  };

  // Tiles come in the order of a chequerboard's colours, so that those next in line do not touch.
  bool plan_round() {
    tiles_.clear();
    first_unfinished_ = 0;
    ++round_;
    if (sweeps_left_ <= 0) return false;
    sweeps_left_ -= std::exchange(sweeps_in_round_, 0);  // The round that finds none left only checks.
    const Point shift = for_axes([&](int axis) { return grid_.high[axis] > kTileCells ? round_ % kTileCells : 0; });
    const Point counts = for_axes([&](int axis) { return (grid_.high[axis] + shift[axis] - 1) / kTileCells + 1; });
    Box{{}, {2, 2, 2}}.for_points([&](Point colour) {
      Box{{}, for_axes([&](int axis) { return (counts[axis] + 1 - colour[axis]) / 2; })}.for_points([&](Point place) {
        const Point low = for_axes([&](int a) { return (2 * place[a] + colour[a]) * kTileCells - shift[a]; });
        const Box cells = Box{low, low + Point{kTileCells, kTileCells, kTileCells}}.within(grid_);
        if (!is_optimal(cells)) tiles_.push_back({cells, kWaiting});
      });
    });
    return !tiles_.empty();
  }

  std::size_t next_free_tile() const {
    const std::size_t end = std::min(tiles_.size(), first_unfinished_ + 64);
    for (std::size_t tile = first_unfinished_; tile < end; ++tile) {
      bool free = tiles_[tile].stage == kWaiting;
      for (std::size_t earlier = first_unfinished_; free && earlier < tile; ++earlier) {
        const Tile& other = tiles_[earlier];
        free = other.stage == kFinished || with_neighbours(tiles_[tile].cells).within(other.cells).empty();
      }
      if (free) return tile;
    }
    return tiles_.size();
  }

  const Box positions_;
  const Point cell_;
  const Box grid_;
  std::vector<Cell<T>> cells_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Tile> tiles_;
  std::size_t first_unfinished_ = 0;
  Index round_ = -1, sweeps_left_, sweeps_in_round_ = 0;
  bool ended_ = false;
};

JAXDICT_END_TARGET
