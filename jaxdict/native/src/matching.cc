// Finds the patches that are nearest to each reference, as in restore/matching.py.

#include "simd.h"

JAXDICT_BEGIN_TARGET

// The squared distances from one patch to a vector's worth of neighbouring patches, at each of kRuns places.
constexpr Index kRuns = 8;

template <class T>
void measure(T* distances, const T* reference, const Index* runs, const std::vector<Index>& entries) {
  Vector<T> sums[kRuns] = {};
  for (const Index entry : entries) {
    const T* own = reference + entry;
    for (Index run = 0; run < kRuns; ++run) {
      const Vector<T> difference = load(own + runs[run]) - *own;
      sums[run] += difference * difference;
    }
  }
  for (Index run = 0; run < kRuns; ++run) store(distances + run * kLanes<T>, sums[run]);
}

// Distances are compared as integers, which keeps their order and lets a bisection end.
template <class T>
using Rank = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

template <class R>
Index count_below(const R* ranks, Index size, R limit) {
  Vector<R> counts{};
  for (Index i = 0; i < size; i += kLanes<R>) counts = load(ranks + i) < limit ? counts + 1 : counts;
  return reduce<Sum>(counts);
}

// Writes the positions of the `count` lowest ranks, and may write to one entry more. Ties go to the first.
template <class R>
void select_lowest(Index* chosen, const R* ranks, Index size, Index count) {
  R low = 0, high = std::numeric_limits<R>::max();  // At most `count` are below the one, and no fewer below the other.
  while (high - low > 1) {
    const R middle = low + (high - low) / 2;
    const Index below = count_below(ranks, size, middle);
    if (below <= count) low = middle;
    if (below >= count) high = middle;
  }
  Index taken = 0;
  for (Index first = 0; first < size; first += kLanes<R>) {
    if (reduce<Largest>(low - load(ranks + first)) <= 0) continue;
    for (Index i = first; i < first + kLanes<R>; ++i) {
      chosen[taken] = i;
      taken += ranks[i] < low;
    }
  }
  for (Index i = 0; i < size && taken < count; ++i) {
    if (ranks[i] == low) chosen[taken++] = i;
  }
}

template <class T>
void run(const MatchingTask<T>& task, Queue& queue) {
  using R = Rank<T>;
  constexpr R kLast = std::numeric_limits<R>::max() - 1;
  const Index per_row = round_up(task.width, kLanes<T>) / kLanes<T>;
  const Index run_count = round_up(task.rows * per_row, kRuns), slots = run_count * kLanes<T>;
  const Index total = task.channels * task.size;
  Scratch<T> signal(total + kLanes<T>), distances(slots);
  Scratch<R> ranks(slots), least(task.size + kLanes<T>);
  std::vector<Index> entries, runs(run_count), chosen(task.group + 1);
  std::vector<R> padding(slots);

  for (Index item, end; queue.take(item, end);) {
    // Copies, since a vector may reach past the end.
    std::fill_n(std::copy_n(task.signal[item], total, signal.data()), kLanes<T>, T(0));
    for (Index i = 0; i < task.size + kLanes<T>; ++i) least[i] = i < task.size && task.allowed[item][i] ? 1 : kLast;

    const auto [first_entry, last_entry] = span(task.offsets[item], task.features);
    const auto [first_row, last_row] = span(task.window[item], task.rows);
    entries.clear();
    for (Index channel = 0; channel < task.channels; ++channel) {
      for (Index f = 0; f < task.features; ++f) entries.push_back(channel * task.size + task.offsets[item][f]);
    }
    for (Index run = 0; run < run_count; ++run) {
      const Index column = run % per_row * kLanes<T>;
      runs[run] = task.window[item][std::min(run / per_row, task.rows - 1)] + column;
      for (Index lane = 0; lane < kLanes<T>; ++lane) {
        padding[run * kLanes<T> + lane] = run / per_row < task.rows && column + lane < task.width ? 0 : kLast;
      }
    }
    const auto shift = [&](Index slot) { return runs[slot / kLanes<T>] + slot % kLanes<T>; };
    Index own_slot = 0;
    while (own_slot < slots && (shift(own_slot) != 0 || padding[own_slot])) ++own_slot;
    require(own_slot < slots && first_entry == 0, "the window must hold its reference, and a patch its corner");

    for (Index reference = 0; reference < task.references; ++reference) {
      const Index corner = task.corners[item][reference];
      std::int32_t* members = task.members[item] + reference * task.group;
      if (corner < 0) {
        std::fill_n(members, task.group, -1);
        continue;
      }
      require(corner + first_row >= 0 && corner + last_row + task.width + last_entry <= task.size,
              "a window reaches outside the signal");
      for (Index run = 0; run < run_count; run += kRuns) {
        measure(distances + run * kLanes<T>, signal + corner, runs.data() + run, entries);
      }
      for (Index run = 0, slot = 0; run < run_count; ++run, slot += kLanes<T>) {
        const Vector<R> bits = Vector<R>(magnitude(load(distances + slot)));
        const Vector<R> floor = larger(load(least + corner + runs[run]), load(padding.data() + slot));
        store(ranks + slot, larger(bits < kLast ? bits + 1 : Vector<R>{} + kLast, floor));
      }
      ranks[own_slot] = 0;
      select_lowest(chosen.data(), ranks.data(), slots, task.group);
      for (Index i = 0; i < task.group; ++i) members[i] = corner + (ranks[chosen[i]] < kLast ? shift(chosen[i]) : 0);
    }
  }
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(MatchingTask)
