// What each kernel reads and writes, in the order that calls.py passes it.
#pragma once

#include <algorithm>
#include <utility>

#include "operands.h"

namespace jaxdict {

constexpr Index kPanel = 64;  // Atoms in a panel. Rows over the atoms are padded to whole panels.
constexpr Index kTile = 6;    // Signals multiplied by a panel at once; 6 × 4 sums fill the registers.
constexpr Index kGroup = 4 * kTile;  // Signals that share one pass over the dictionary.

enum Status : std::int32_t { kOk = 0, kNotConverged = 1, kNonFinite = 2 };  // As in _core/codes.py.

constexpr Index round_up(Index size, Index multiple) { return (size + multiple - 1) / multiple * multiple; }

// What every coder is given. An item is one signal.
template <class T>
struct CodingTask {
  Index count, atoms, features, width;  // `width` is `atoms` with its padding.
  Operand<const T> unit;                // atoms × features; each of norm 1 or 0.
  Operand<const T> panels;              // The same, as panels of features × kPanel.
  Operand<const T> inverse_norms;       // Of the caller's atoms; 0 for zero atoms and padding.
  Operand<const T> gram;                // atoms × width; optional.
  Operand<const T> signals;
  Operand<const std::uint8_t> mask;  // Optional.
  Operand<const std::uint8_t> allowed;  // The atoms that each signal may use. Optional, and only with a mask.
  Operand<std::int32_t> status;

  Index grain() const { return count < 16 * kGroup ? kTile : width * features > 1 << 14 ? kGroup : 2 * kGroup; }

 protected:
  Items read(Buffers& buffers) {
    const auto status_buffer = buffers.result(), unit_buffer = buffers.argument();
    const Items items(status_buffer, 0);
    count = items.count();
    atoms = extent(unit_buffer, 2);
    features = extent(unit_buffer, 1);
    width = round_up(atoms, kPanel);
    require(width <= INT32_MAX, "too many atoms");
    unit = items.view<const T>(unit_buffer, {atoms, features});
    panels = items.view<const T>(buffers.argument(), {width / kPanel, features, kPanel});
    inverse_norms = items.view<const T>(buffers.argument(), {width});
    gram = items.optional<const T>(buffers.argument(), {atoms, width});
    signals = items.view<const T>(buffers.argument(), {features});
    mask = items.optional<const std::uint8_t>(buffers.argument(), {features});
    allowed = items.optional<const std::uint8_t>(buffers.argument(), {atoms});
    require(mask || !allowed, "a choice of atoms needs a mask");
    status = items.view<std::int32_t>(status_buffer, {});
    return items;
  }
};

template <class T>
struct OmpTask : CodingTask<T> {
  bool positive, order_recursive;
  Index sparsity;
  Operand<const T> max_residual;
  Operand<std::int32_t> indices;
  Operand<T> values;

  OmpTask(Buffers buffers, bool positive, bool order_recursive)
      : positive(positive), order_recursive(order_recursive) {
    const Items items = this->read(buffers);
    const auto index_buffer = buffers.result();
    sparsity = extent(index_buffer, 1);
    max_residual = items.view<const T>(buffers.argument(), {});
    indices = items.view<std::int32_t>(index_buffer, {sparsity});
    values = items.view<T>(buffers.result(), {sparsity});
  }
};

enum LassoForm : Index { kPenalised = 0, kBasisPursuit = 1, kSimplex = 2 };  // As in calls.py.

template <class T>
struct LassoTask : CodingTask<T> {
  LassoForm form;
  bool positive, weighted;  // If `weighted`, `l1` has an entry for each atom.
  Index max_steps;
  Operand<const T> l1, l2, tolerance, max_residual;
  Operand<const T> start;  // Optional.
  Operand<T> values;

  LassoTask(Buffers buffers, Index form, bool positive, Index max_steps)
      : form(LassoForm(form)), positive(positive), max_steps(max_steps) {
    const Items items = this->read(buffers);
    const auto l1_buffer = buffers.argument();
    weighted = extent(l1_buffer, 1) > 1;
    l1 = items.view<const T>(l1_buffer, {weighted ? this->atoms : 1});
    for (auto* setting : {&l2, &tolerance, &max_residual}) *setting = items.view<const T>(buffers.argument(), {});
    start = items.optional<const T>(buffers.argument(), {this->atoms});
    values = items.view<T>(buffers.result(), {this->atoms});
  }

  bool has_few_atoms() const { return this->atoms <= 4 && form == kPenalised && !this->mask; }
  Index grain() const { return has_few_atoms() ? 2048 : CodingTask<T>::grain(); }
};

template <class T>
struct BayesTask : CodingTask<T> {
  bool fixed_point, learns_noise;
  Index steps;
  Operand<const T> noise_std, min_noise, tolerance, prune, priors;  // The first and last are optional.
  Operand<T> mean, variance, prior, noise, log_evidence;

  // `rule` is the `kernel_number` of coders/bayes/rules.py.
  BayesTask(Buffers buffers, Index rule, Index steps) : fixed_point(rule == 1), steps(steps) {
    const Items items = this->read(buffers);
    noise_std = items.optional<const T>(buffers.argument(), {});
    learns_noise = !noise_std;
    for (auto* setting : {&min_noise, &tolerance, &prune}) *setting = items.view<const T>(buffers.argument(), {});
    priors = items.optional<const T>(buffers.argument(), {this->atoms});
    for (auto* row : {&mean, &variance, &prior}) *row = items.view<T>(buffers.result(), {this->atoms});
    for (auto* figure : {&noise, &log_evidence}) *figure = items.view<T>(buffers.result(), {});
  }

  Index grain() const { return kTile; }
};

// An item is one signal.
template <class T>
struct SupportTask {
  Index count, atoms, features;
  Operand<const T> dictionary, right, l2;
  Operand<const std::uint8_t> support, mask;  // The mask is optional.
  Operand<T> solution;

  explicit SupportTask(Buffers buffers) {
    const auto solution_buffer = buffers.result(), dictionary_buffer = buffers.argument();
    const Items items(solution_buffer, 1);
    count = items.count();
    atoms = extent(dictionary_buffer, 2);
    features = extent(dictionary_buffer, 1);
    dictionary = items.view<const T>(dictionary_buffer, {atoms, features});
    right = items.view<const T>(buffers.argument(), {atoms});
    l2 = items.view<const T>(buffers.argument(), {});
    support = items.view<const std::uint8_t>(buffers.argument(), {atoms});
    mask = items.optional<const std::uint8_t>(buffers.argument(), {features});
    solution = items.view<T>(solution_buffer, {atoms});
  }

  Index grain() const { return kGroup; }
};

// An item is one dictionary.
template <class T>
struct SweepTask {
  bool positive;
  Index count, atoms, features;
  Operand<const T> dictionary, gram, neg_gradient, step_size;
  Operand<T> updated;

  SweepTask(Buffers buffers, bool positive) : positive(positive) {
    const auto updated_buffer = buffers.result();
    const Items items(updated_buffer, 2);
    count = items.count();
    atoms = extent(updated_buffer, 2);
    features = extent(updated_buffer, 1);
    dictionary = items.view<const T>(buffers.argument(), {atoms, features});
    gram = items.view<const T>(buffers.argument(), {atoms, atoms});
    neg_gradient = items.view<const T>(buffers.argument(), {atoms, features});
    step_size = items.view<const T>(buffers.argument(), {});
    updated = items.view<T>(updated_buffer, {atoms, features});
  }

  Index grain() const { return 1; }
};

// An item is one dictionary with all of its signals.
template <class T>
struct KsvdTask {
  Index count, atoms, features, signals, slots;
  T damping;
  bool refit, positive;
  Operand<const T> dictionary, residuals, values, inertia;
  Operand<const std::int32_t> indices;
  Operand<const std::uint8_t> mask;  // Optional.
  Operand<T> updated, scratch;

  KsvdTask(Buffers buffers, double damping, bool refit, bool positive)
      : damping(T(damping)), refit(refit), positive(positive) {
    const auto updated_buffer = buffers.result(), value_buffer = buffers.argument();
    const Items items(updated_buffer, 2);
    count = items.count();
    atoms = extent(updated_buffer, 2);
    features = extent(updated_buffer, 1);
    signals = extent(value_buffer, 2);
    slots = extent(value_buffer, 1);
    values = items.view<const T>(value_buffer, {signals, slots});
    indices = items.view<const std::int32_t>(buffers.argument(), {signals, slots});
    dictionary = items.view<const T>(buffers.argument(), {atoms, features});
    residuals = items.view<const T>(buffers.argument(), {signals, features});
    mask = items.optional<const std::uint8_t>(buffers.argument(), {signals, features});
    inertia = items.view<const T>(buffers.argument(), {atoms});
    updated = items.view<T>(updated_buffer, {atoms, features});
    scratch = items.view<T>(buffers.result(), {signals, features});
  }

  Index grain() const { return 1; }
};

// The least and the greatest of some positions.
inline std::pair<Index, Index> span(const std::int32_t* positions, Index count) {
  const auto [least, greatest] = std::minmax_element(positions, positions + count);
  return {*least, *greatest};
}

// An item is one tile, flattened, with all of its channels. A patch is known by the position of its corner.
template <class T>
struct MatchingTask {
  Index count, channels, size, references, features, rows, width, group;
  Operand<const T> signal;
  Operand<const std::uint8_t> allowed;  // Where a member's corner may lie.
  Operand<const std::int32_t> corners;  // Of the references; -1 for none.
  Operand<const std::int32_t> offsets;  // From a corner to each entry of its patch.
  Operand<const std::int32_t> window;   // From a reference to the start of each row of `width` candidates.
  Operand<std::int32_t> members;

  MatchingTask(Buffers buffers, Index width) : width(width) {
    const auto member_buffer = buffers.result(), signal_buffer = buffers.argument();
    const Items items(member_buffer, 2);
    count = items.count();
    references = extent(member_buffer, 2);
    group = extent(member_buffer, 1);
    channels = extent(signal_buffer, 2);
    size = extent(signal_buffer, 1);
    signal = items.view<const T>(signal_buffer, {channels, size});
    allowed = items.view<const std::uint8_t>(buffers.argument(), {size});
    corners = items.view<const std::int32_t>(buffers.argument(), {references});
    const auto offset_buffer = buffers.argument(), window_buffer = buffers.argument();
    features = extent(offset_buffer, 1);
    rows = extent(window_buffer, 1);
    offsets = items.view<const std::int32_t>(offset_buffer, {features});
    window = items.view<const std::int32_t>(window_buffer, {rows});
    members = items.view<std::int32_t>(member_buffer, {references, group});
    require(0 < width && width <= size && group <= rows * width, "the window is too wide, or holds too few patches");
  }

  Index grain() const { return 1; }
};

// An item is one channel of one tile.
template <class T>
struct CombiningTask {
  Index count, size, references, group, features;
  Operand<const T> guide, noisy;
  Operand<const T> variances;           // Summed over the patch whose corner lies there.
  Operand<const std::int32_t> members;  // A group that starts with -1 is skipped.
  Operand<const std::int32_t> offsets;
  Operand<T> totals, weights;  // A patch's weight is put at its corner.

  explicit CombiningTask(Buffers buffers) {
    const auto total_buffer = buffers.result();
    const Items items(total_buffer, 1);
    count = items.count();
    size = extent(total_buffer, 1);
    guide = items.view<const T>(buffers.argument(), {size});
    noisy = items.view<const T>(buffers.argument(), {size});
    variances = items.view<const T>(buffers.argument(), {size});
    const auto member_buffer = buffers.argument(), offset_buffer = buffers.argument();
    references = extent(member_buffer, 2);
    group = extent(member_buffer, 1);
    features = extent(offset_buffer, 1);
    members = items.view<const std::int32_t>(member_buffer, {references, group});
    offsets = items.view<const std::int32_t>(offset_buffer, {features});
    totals = items.view<T>(total_buffer, {size});
    weights = items.view<T>(buffers.result(), {size});
  }

  Index grain() const { return 1; }
};

}  // namespace jaxdict
