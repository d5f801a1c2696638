// What the convolutional kernels read and write, in the order that calls.py passes it.
#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "../tasks.h"

namespace jaxdict {

using Point = std::array<Index, 3>;

// A signal is channels × size, and an atom channels × support.
struct ConvShape {
  Index atoms, channels;
  Point support, size;

  Point positions() const { return {size[0] - support[0] + 1, size[1] - support[1] + 1, size[2] - support[2] + 1}; }
  // How far apart two positions can be, and their atoms still overlap.
  Point reach() const { return {support[0] - 1, support[1] - 1, support[2] - 1}; }
  Point lags() const { return {2 * support[0] - 1, 2 * support[1] - 1, 2 * support[2] - 1}; }
};

// Lets threads share the work on a signal. The first to arrive sets it up, and it is freed when the last one leaves.
class Board {
 public:
  explicit Board(Index signals) : jobs_(signals), started_(signals) {}

  // Null if the work is over.
  template <class Job, class... Arguments>
  std::shared_ptr<Job> join(Index signal, Arguments... arguments) {
    const std::lock_guard lock(mutex_);
    if (started_[signal]) return std::static_pointer_cast<Job>(jobs_[signal].lock());
    const std::shared_ptr<Job> job(new Job(arguments...));
    started_[signal] = true;
    jobs_[signal] = job;
    return job;
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<void>> jobs_;
  std::vector<bool> started_;
};

inline Point last_axes(const Buffer& buffer) { return {extent(buffer, 3), extent(buffer, 2), extent(buffer, 1)}; }

inline ConvShape read_shape(const Buffer& atoms, const Buffer& signals) {
  const ConvShape shape{extent(atoms, 5), extent(atoms, 4), last_axes(atoms), last_axes(signals)};
  for (const Index count : shape.positions()) require(count > 0, "an atom is longer than the signal");
  return shape;
}

// The first items are the signals. Then each comes round again, so that an idle thread helps with an unfinished one.
template <class T>
struct ConvLassoTask {
  bool positive;
  Index max_steps, count, signal_count;
  ConvShape shape;
  Operand<const T> atoms;    // Each of norm 1 or 0.
  Operand<const T> signals;  // Finite, and 0 where missing.
  Operand<const std::uint8_t> mask;  // Optional.
  Operand<const std::int32_t> used;  // How many positions along each axis are not padding.
  Operand<const T> l1, l2, tolerance;
  Operand<const T> factors;  // For each atom, what brings its values to the caller's units.
  Operand<const T> correlations;  // Of the signal with each atom. Optional.
  Operand<const T> gram;          // Of each atom with each, at every lag. It comes with `correlations`.
  Operand<std::int32_t> status;
  Operand<T> values;
  std::shared_ptr<Board> board;

  ConvLassoTask(Buffers buffers, bool positive, Index max_steps) : positive(positive), max_steps(max_steps) {
    const auto status_buffer = buffers.result(), atom_buffer = buffers.argument(), signal_buffer = buffers.argument();
    const Items items(status_buffer, 0);
    shape = read_shape(atom_buffer, signal_buffer);
    const auto [n_atoms, channels, support, size] = shape;
    const Point positions = shape.positions(), lags = shape.lags();
    atoms = items.view<const T>(atom_buffer, {n_atoms, channels, support[0], support[1], support[2]});
    signals = items.view<const T>(signal_buffer, {channels, size[0], size[1], size[2]});
    mask = items.optional<const std::uint8_t>(buffers.argument(), {channels, size[0], size[1], size[2]});
    used = items.view<const std::int32_t>(buffers.argument(), {3});
    for (auto* row : {&l1, &l2, &factors}) *row = items.view<const T>(buffers.argument(), {n_atoms});
    tolerance = items.view<const T>(buffers.argument(), {});
    correlations = items.optional<const T>(buffers.argument(), {n_atoms, positions[0], positions[1], positions[2]});
    gram = items.optional<const T>(buffers.argument(), {n_atoms, n_atoms, lags[0], lags[1], lags[2]});
    require(bool(correlations) == bool(gram), "the correlations and the Gram matrix come together");
    status = items.view<std::int32_t>(status_buffer, {});
    values = items.view<T>(buffers.result(), {n_atoms, positions[0], positions[1], positions[2]});
    signal_count = items.count();
    count = signal_count * std::clamp<Index>(positions[0] * positions[1] * positions[2] / 4096, 1, 64);
    board = std::make_shared<Board>(signal_count);
  }

  Point used_positions(Index signal) const {
    Point counts = shape.positions();
    for (int axis = 0; axis < 3; ++axis) counts[axis] = std::clamp<Index>(used[signal][axis], 0, counts[axis]);
    return counts;
  }

  Index grain() const { return 1; }
};

// An item is one signal.
template <class T>
struct ConvSynthesisTask {
  Index count;
  ConvShape shape;
  Operand<const T> atoms, values;
  Operand<T> signals;

  explicit ConvSynthesisTask(Buffers buffers) {
    const auto signal_buffer = buffers.result(), atom_buffer = buffers.argument();
    const Items items(signal_buffer, 4);
    count = items.count();
    shape = read_shape(atom_buffer, signal_buffer);
    const auto [n_atoms, channels, support, size] = shape;
    const Point positions = shape.positions();
    atoms = items.view<const T>(atom_buffer, {n_atoms, channels, support[0], support[1], support[2]});
    values = items.view<const T>(buffers.argument(), {n_atoms, positions[0], positions[1], positions[2]});
    signals = items.view<T>(signal_buffer, {channels, size[0], size[1], size[2]});
  }

  Index grain() const { return 1; }
};

// An item is one signal.
template <class T>
struct ConvSupportTask {
  Index count;
  ConvShape shape;
  Operand<const T> atoms, values, right, l2;
  Operand<const std::uint8_t> mask;  // Optional.
  Operand<T> solution;

  explicit ConvSupportTask(Buffers buffers) {
    const auto solution_buffer = buffers.result(), atom_buffer = buffers.argument();
    const Items items(solution_buffer, 4);
    count = items.count();
    const Point positions = last_axes(solution_buffer), support = last_axes(atom_buffer);
    Point size;
    for (int axis = 0; axis < 3; ++axis) size[axis] = positions[axis] + support[axis] - 1;
    shape = {extent(atom_buffer, 5), extent(atom_buffer, 4), support, size};
    atoms = items.view<const T>(atom_buffer, {shape.atoms, shape.channels, support[0], support[1], support[2]});
    for (auto* code : {&values, &right}) {
      *code = items.view<const T>(buffers.argument(), {shape.atoms, positions[0], positions[1], positions[2]});
    }
    l2 = items.view<const T>(buffers.argument(), {shape.atoms});
    mask = items.optional<const std::uint8_t>(buffers.argument(), {shape.channels, size[0], size[1], size[2]});
    solution = items.view<T>(solution_buffer, {shape.atoms, positions[0], positions[1], positions[2]});
  }

  Index grain() const { return 1; }
};

// An item is one batch of signals.
template <class T>
struct ConvStatisticsTask {
  Index count, signal_count;
  ConvShape shape;
  Point window;  // An atom's support, with an equal margin on each side.
  Operand<const T> residuals, values;
  Operand<T> gram, products, uses, sizes;

  explicit ConvStatisticsTask(Buffers buffers) {
    const auto gram_buffer = buffers.result(), product_buffer = buffers.result();
    const auto residual_buffer = buffers.argument(), value_buffer = buffers.argument();
    const Items items(gram_buffer, 5);
    count = items.count();
    signal_count = extent(value_buffer, 5);
    const Point positions = last_axes(value_buffer), size = last_axes(residual_buffer);
    window = last_axes(product_buffer);
    shape = {extent(value_buffer, 4), extent(residual_buffer, 4), {}, size};
    for (int axis = 0; axis < 3; ++axis) shape.support[axis] = size[axis] - positions[axis] + 1;
    const Point lags = shape.lags();
    residuals = items.view<const T>(residual_buffer, {signal_count, shape.channels, size[0], size[1], size[2]});
    values = items.view<const T>(value_buffer, {signal_count, shape.atoms, positions[0], positions[1], positions[2]});
    gram = items.view<T>(gram_buffer, {shape.atoms, shape.atoms, lags[0], lags[1], lags[2]});
    products = items.view<T>(product_buffer, {shape.atoms, shape.channels, window[0], window[1], window[2]});
    for (auto* row : {&uses, &sizes}) *row = items.view<T>(buffers.result(), {shape.atoms});
  }

  Index grain() const { return 1; }
};

}  // namespace jaxdict
