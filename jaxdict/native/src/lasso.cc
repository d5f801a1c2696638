// The lasso, basis pursuit and simplex coding. Up to three solvers take a signal, each from where the last one
// stopped, until one can certify its code: the active set, the same in double precision, and QR on the atoms.

#include "active_set.h"
#include "few_atoms.h"
#include "refinement.h"
#include "widened.h"

JAXDICT_BEGIN_TARGET

// The slower solvers, which the signals of one thread share. Most calls never need them.
template <class T, bool Positive>
struct Fallbacks {
  std::optional<Widened> widened;
  std::optional<ActiveSet<double, Positive>> wide_solver;
  Refinement<T> refinement;
};

template <class T, bool Positive>
class Lasso {
 public:
  Lasso(const LassoTask<T>& task, Fallbacks<T, Positive>& fallbacks)
      : task_(task), fallbacks_(fallbacks), solver_(task.atoms, task.width), direction_(task.atoms),
        seeds_(task.atoms) {}

  // `start` and `step` return whether another step should follow.
  bool start(const Signal<T>& signal) {
    signal_ = &signal;
    if (signal.energy == 0) return false;
    const T* l1 = task_.l1[signal.item];
    problem_.form = task_.form;
    problem_.weights = task_.weighted ? l1 : nullptr;
    problem_.multiplier = (task_.weighted ? 1.0 : *l1) / signal.scale;
    problem_.l2 = *task_.l2[signal.item];
    problem_.tolerance = *task_.tolerance[signal.item];
    problem_.max_residual = double(*task_.max_residual[signal.item]) / signal.scale;
    if (task_.form != kPenalised) search_.start(signal, problem_, Positive);
    steps_ = 0;
    solver_.start(signal, problem_);
    seeds_left_ = task_.start ? list_seeds(task_.start[signal.item]) : 0;
    return true;
  }

  bool step() {
    if (seeds_left_ == 0) return step(solver_, *signal_);
    const Index atom = seeds_[--seeds_left_];
    solver_.seed(atom, task_.start[signal_->item][atom] / signal_->scale / signal_->inverse_norm(atom));
    if (seeds_left_ == 0) solver_.end_seeding();
    return true;
  }

  void finish() {
    if (signal_->energy == 0) return write_zeros();
    if (found_ && solver_.optimal()) return write(solver_, *signal_);
    Index size = solver_.size();
    if constexpr (std::is_same_v<T, float>) {
      if (Widened::fits(task_.atoms, task_.features) && solve_in_double(size)) return;
    }
    solve_by_qr(size);
  }

 private:
  using Search = MultiplierSearch<T>;

  // The smallest values go in last. They are the likeliest to be dropped, which costs least at the end of the support.
  Index list_seeds(const T* start) {
    Index count = 0;
    for (Index k = 0; k < task_.atoms; ++k) {
      if (std::abs(start[k]) > 0) seeds_[count++] = k;
    }
    const auto smaller = [start](Index a, Index b) { return std::abs(start[a]) < std::abs(start[b]); };
    std::sort(seeds_.data(), seeds_ + count, smaller);
    return count;
  }

  template <class Wide>
  static PathPoint<Wide> point_of(ActiveSet<Wide, Positive>& solver, const Signal<Wide>& signal) {
    return {signal, solver.atoms(), solver.values(), solver.direction(), solver.size()};
  }

  template <class Wide>
  bool step(ActiveSet<Wide, Positive>& solver, const Signal<Wide>& signal) {
    if (steps_ < task_.max_steps && solver.step()) return ++steps_, true;
    const auto outcome = task_.form == kPenalised ? Search::kFound : search_.advance(point_of(solver, signal));
    found_ = outcome == Search::kFound;
    if (outcome != Search::kMoved) return found_ && solver.check();
    solver.set_penalties(problem_);
    solver.resume();
    return true;
  }

  // If it fails, its code is left where the first solver's was.
  [[gnu::noinline]] bool solve_in_double(Index& size) {
    if (!fallbacks_.widened) {
      fallbacks_.widened.emplace(task_.atoms, task_.features, task_.width);
      fallbacks_.wide_solver.emplace(task_.atoms, task_.width);
    }
    const Signal<double>& signal = fallbacks_.widened->of(*signal_);
    ActiveSet<double, Positive>& solver = *fallbacks_.wide_solver;
    if (task_.form != kPenalised) search_.restart(std::sqrt(kEpsilon<double>));
    solver.start(signal, problem_);
    for (Index i = 0; i < size; ++i) solver.seed(solver_.atoms()[i], solver_.values()[i]);
    solver.end_seeding();
    while (step(solver, signal)) continue;
    if (found_ && solver.optimal()) return write(solver, signal), true;
    size = solver.size();
    std::copy_n(solver.atoms(), size, solver_.atoms());
    std::copy_n(solver.values(), size, solver_.values());
    return false;
  }

  [[gnu::noinline]] void solve_by_qr(Index size) {
    Refinement<T>& refinement = fallbacks_.refinement;
    PathPoint<T> point{*signal_, solver_.atoms(), solver_.values(), direction_, size};
    Rules rules{Positive, false, task_.atoms, task_.max_steps - steps_};
    if (task_.form != kPenalised) search_.restart(kEpsilon<T> / 1024);
    bool optimal = false;
    for (auto outcome = Search::kMoved; outcome == Search::kMoved; rules.trusts_start = true) {
      optimal = refinement.solve_lasso(*signal_, problem_, rules, solver_.atoms(), point.values, point.size);
      if (task_.form != kPenalised && optimal) refinement.write_direction(direction_);
      outcome = task_.form != kPenalised && optimal ? search_.advance(point) : Search::kFound;
      optimal &= outcome == Search::kFound;
    }
    write(point, optimal);
  }

  void write_zeros() const {
    std::fill_n(task_.values[signal_->item], task_.atoms, T(0));
    *task_.status[signal_->item] = signal_->finite ? kOk : kNonFinite;
  }

  template <class Wide>
  void write(ActiveSet<Wide, Positive>& solver, const Signal<Wide>& signal) {
    const Wide* direction = task_.form == kBasisPursuit ? solver.direction() : nullptr;
    write(PathPoint<Wide>{signal, solver.atoms(), solver.values(), direction, solver.size()}, true);
  }

  template <class Wide>
  void write(const PathPoint<Wide>& point, bool optimal) {
    const Signal<Wide>& signal = point.signal;
    if (task_.form != kPenalised) search_.finish(point, optimal);
    T* values = task_.values[signal.item];
    bool finite = signal.finite;
    std::fill_n(values, task_.atoms, T(0));
    for (Index i = 0; i < point.size; ++i) {
      const Index atom = point.atoms[i];
      finite &= std::isfinite(values[atom] = T(point.values[i] * signal.inverse_norm(atom) * signal.scale));
    }
    *task_.status[signal.item] = !finite ? kNonFinite : optimal ? kOk : kNotConverged;
  }

  const LassoTask<T>& task_;
  Fallbacks<T, Positive>& fallbacks_;
  ActiveSet<T, Positive> solver_;
  Search search_;
  LassoProblem<T> problem_{};
  Scratch<T> direction_;
  Scratch<Index> seeds_;  // The atoms of the start that have yet to be put in.
  const Signal<T>* signal_ = nullptr;
  Index steps_ = 0, seeds_left_ = 0;
  bool found_ = false;  // The multiplier is right.
};

template <class T, bool Positive, int Atoms = 4>
Shortcut few_atoms(const LassoTask<T>& task) {
  if constexpr (Atoms > 1) {
    if (task.atoms < Atoms) return few_atoms<T, Positive, Atoms - 1>(task);
  }
  return FewAtoms<T, Positive, Atoms>(task);
}

template <class T, bool Positive>
void run_lasso(const LassoTask<T>& task, Queue& queue) {
  Fallbacks<T, Positive> fallbacks;
  Lasso<T, Positive> solvers[] = {{task, fallbacks}, {task, fallbacks}};
  for_each_signal(task, queue, solvers, task.has_few_atoms() ? few_atoms<T, Positive>(task) : Shortcut());
}

template <class T>
void run(const LassoTask<T>& task, Queue& queue) {
  task.positive ? run_lasso<T, true>(task, queue) : run_lasso<T, false>(task, queue);
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(LassoTask)
