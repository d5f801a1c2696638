// The convolutional lasso, by working sets on overlapping tiles. It solves the problem of conv/lasso.py.
//
// A visit to a tile rebuilds its residual, correlates that with the atoms, adds the worst violators of the optimality
// conditions to the tile's non-zeros, and improves them all. It ends when every cell is found optimal.

#include "correlator.h"
#include "working_set.h"

JAXDICT_BEGIN_TARGET

template <class T>
class TileSolver {
 public:
  explicit TileSolver(const ConvLassoTask<T>& task)
      : task_(task),
        shape_(task.shape),
        reach_(shape_.reach()),
        cell_(cell_size(shape_)),
        patch_(shape_, patch_size()),
        correlator_(shape_, cell_),
        set_(shape_, patch_),
        excess_(correlator_.slots()),
        best_atoms_(correlator_.slots()) {}

  Index visit(Index signal, Tiling<T>& tiling, const Box& tile, Index round, Index sweeps) {
    settings_ = {task_.l1[signal], task_.l2[signal], *task_.tolerance[signal], task_.positive};
    rebuild_residual(signal, tiling, tile);
    set_.reset(settings_);
    T worst = 0;
    tile.for_points([&](Point place) {
      Cell<T>& cell = tiling[place];
      T own = 0;
      for (const Coefficient<T>& coefficient : cell.coefficients) own = std::max(own, set_.offer(coefficient));
      if (cell.optimal) return;
      own = std::max(own, offer_violators(signal, tiling, place));
      cell.optimal = own <= 1;
      worst = std::max(worst, own);
    });
    if (worst <= 1 || sweeps == 0) return 0;

    const Index taken = set_.solve(std::max(T(0.5), worst / 50), sweeps, round);
    tile.for_points([&](Point place) { tiling[place].coefficients.clear(); });
    for (const Coefficient<T>& member : set_.members()) {
      if (member.value != 0) tiling[tiling.cell_of(member.position)].coefficients.push_back(member);
    }
    tiling.with_neighbours(tile).for_points([&](Point place) { tiling[place].optimal = false; });
    return taken;
  }

 private:
  // A tile's entries, and those of every atom that overlaps them.
  Point patch_size() const {
    return for_axes([&](int a) { return std::min(kTileCells * cell_[a] + 3 * reach_[a], shape_.size[a]); });
  }

  void rebuild_residual(Index signal, Tiling<T>& tiling, const Box& tile) {
    const Box overlapping = tiling.positions(tile).grown(reach_, reach_).within({{}, shape_.positions()});
    patch_.set_atoms(task_.atoms[signal]);
    patch_.place(overlapping.grown({}, reach_), task_.mask ? task_.mask[signal] : nullptr);
    patch_.load_signal(task_.signals[signal]);
    tiling.with_neighbours(tile).for_points([&](Point place) {
      for (const Coefficient<T>& term : tiling[place].coefficients) {
        if (overlapping.holds(term.position)) patch_.subtract_term(term.atom, patch_.offset(term.position), term.value);
      }
    });
  }

  // Neighbouring shifts violate their conditions together, and one of them is usually enough. So the working set is
  // offered only the worst in each small block.
  T offer_violators(Index signal, Tiling<T>& tiling, const Point& place) {
    const Box positions = tiling.positions(place);
    if (task_.gram && !patch_.masked()) {
      correlator_.look_up(task_.correlations[signal], task_.gram[signal], tiling, place);
    } else {
      correlator_.correlate(patch_, positions);
    }
    for (const Coefficient<T>& term : tiling[place].coefficients) {
      correlator_.row(term.atom)[correlator_.slot(term.position - positions.low)] = 0;
    }
    if (!find_best_atoms(positions.size())) return 0;

    const Point block = for_axes([&](int a) { return std::max<Index>(shape_.support[a] / 16, 2); });
    const Box cell_box{{}, positions.size()};
    T worst = 0;
    Box{{}, for_axes([&](int a) { return (cell_box.high[a] + block[a] - 1) / block[a]; })}.for_points([&](Point place) {
      const Point low = for_axes([&](int a) { return place[a] * block[a]; });
      Point best = low;
      T highest = 0;
      Box{low, low + block}.within(cell_box).for_points([&](Point point) {
        if (excess_[correlator_.slot(point)] > highest) {
          highest = excess_[correlator_.slot(point)];
          best = point;
        }
      });
      if (highest > 0) {
        worst = std::max(worst, set_.offer({positions.low + best, Index(best_atoms_[correlator_.slot(best)]), 0}));
      }
    });
    return worst;
  }

  // At each position, the atom whose correlation most exceeds its penalty. Returns false if there is none anywhere.
  bool find_best_atoms(const Point& size) {
    Vector<T> highest{};
    const T margin = 1 + settings_.tolerance;
    Box{{}, size}.for_rows([&](Point start) {
      for (Index slot = correlator_.slot(start), end = slot + size[2]; slot < end; slot += kLanes<T>) {
        Vector<T> excess{}, best{};
        for (Index atom = 0; atom < shape_.atoms; ++atom) {
          const Vector<T> correlations = load(correlator_.row(atom) + slot);
          const Vector<T> sizes = settings_.positive ? correlations : magnitude(correlations);
          const Vector<T> own = sizes - margin * settings_.l1[atom];
          best = own > excess ? Vector<T>{} + T(atom) : best;
          excess = larger(own, excess);
        }
        store(excess_ + slot, excess);
        store(best_atoms_ + slot, best);
        highest = larger(highest, excess);
      }
    });
    return reduce<Largest>(highest) > 0;
  }

  const ConvLassoTask<T>& task_;
  const ConvShape shape_;
  const Point reach_;
  const Point cell_;
  Patch<T> patch_;
  Correlator<T> correlator_;
  WorkingSet<T> set_;
  Scratch<T> excess_, best_atoms_;
  Settings<T> settings_{};
};

template <class T>
void write_code(const ConvLassoTask<T>& task, Index signal, Tiling<T>& tiling) {
  const Point positions = task.shape.positions();
  T* values = task.values[signal];
  std::fill_n(values, task.shape.atoms * volume(positions), T(0));
  bool finite = true;
  tiling.grid().for_points([&](Point place) {
    for (const Coefficient<T>& term : tiling[place].coefficients) {
      const T value = term.value * task.factors[signal][term.atom];
      values[term.index(positions)] = value;
      finite = finite && std::isfinite(value);
    }
  });
  *task.status[signal] = !finite ? kNonFinite : tiling.is_optimal(tiling.grid()) ? kOk : kNotConverged;
}

template <class T>
void run(const ConvLassoTask<T>& task, Queue& queue) {
  TileSolver<T> solver(task);
  for (Index item, end; queue.take(item, end);) {
    const Index signal = item % task.signal_count;
    const Point positions = task.used_positions(signal);
    const auto tiling = task.board->template join<Tiling<T>>(signal, positions, cell_size(task.shape), task.max_steps);
    const auto visit = [&](const Box& tile, Index round, Index sweeps) {
      return solver.visit(signal, *tiling, tile, round, sweeps);
    };
    if (tiling && tiling->work(visit)) write_code(task, signal, *tiling);
  }
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(ConvLassoTask)
