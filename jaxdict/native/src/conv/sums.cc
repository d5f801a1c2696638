// Sums over the non-zeros of convolutional codes: the signal that they stand for, and the statistics of
// conv/statistics.py.

#include "coefficients.h"

JAXDICT_BEGIN_TARGET

// Visits the rows that a placed window shares with a signal, by their offsets in each.
template <class Function>
void for_shared_rows(const Box& window, const ConvShape& shape, Function visit) {
  const Box shared = window.within({{}, shape.size});
  if (shared.empty()) return;
  const Point size = window.size();
  for (Index channel = 0; channel < shape.channels; ++channel) {
    shared.for_rows([&](Point row) {
      visit(channel * volume(size) + dot(row - window.low, strides_of(size)),
            channel * volume(shape.size) + dot(row, strides_of(shape.size)), shared.size()[2]);
    });
  }
}

template <class T>
void run(const ConvSynthesisTask<T>& task, Queue& queue) {
  const ConvShape& shape = task.shape;
  std::vector<Coefficient<T>> terms;
  for (Index item, end; queue.take(item, end);) {
    T* signal = task.signals[item];
    std::fill_n(signal, shape.channels * volume(shape.size), T(0));
    list_nonzeros(terms, task.values[item], shape);
    for (const Coefficient<T>& term : terms) {
      const T* atom = task.atoms[item] + term.atom * shape.channels * volume(shape.support);
      for_shared_rows({term.position, term.position + shape.support}, shape, [&](Index own, Index at, Index length) {
        add_scaled(signal + at, term.value, atom + own, length);
      });
    }
  }
}

// Adds the product of each two terms whose atoms overlap. They are sorted into cells as large as an atom, to find them.
template <class T>
void add_pairs(T* gram, const std::vector<Coefficient<T>>& terms, const ConvShape& shape) {
  const Point reach = shape.reach(), lags = shape.lags(), positions = shape.positions();
  const auto cell_of = [&](const Point& at) { return for_axes([&](int a) { return at[a] / shape.support[a]; }); };
  const Box grid{{}, cell_of(positions + reach)};
  const auto number = [&](const Point& cell) { return dot(cell, strides_of(grid.high)); };
  std::vector<Index> starts(volume(grid.high) + 1);
  for (const Coefficient<T>& term : terms) ++starts[number(cell_of(term.position))];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<Coefficient<T>> sorted(terms.size());
  for (const Coefficient<T>& term : terms) sorted[--starts[number(cell_of(term.position))]] = term;

  for (const Coefficient<T>& term : terms) {
    const Box reached = Box::around(term.position).grown(reach, reach);
    const Box cells = Box::around(cell_of(term.position)).grown({1, 1, 1}, {1, 1, 1}).within(grid);
    T* row = gram + term.atom * shape.atoms * volume(lags);
    cells.for_rows([&](Point cell) {
      for (Index i = starts[number(cell)], end = starts[number(cell) + cells.size()[2]]; i < end; ++i) {
        const Coefficient<T>& other = sorted[i];
        if (!reached.holds(other.position)) continue;
        const Index lag = dot(other.position - reached.low, strides_of(lags));
        row[other.atom * volume(lags) + lag] += term.value * other.value;
      }
    });
  }
}

template <class T>
void run(const ConvStatisticsTask<T>& task, Queue& queue) {
  const ConvShape& shape = task.shape;
  const Point margin = for_axes([&](int axis) { return (task.window[axis] - shape.support[axis]) / 2; });
  const Index window_size = shape.channels * volume(task.window);
  std::vector<Coefficient<T>> terms;
  for (Index item, end; queue.take(item, end);) {
    std::fill_n(task.gram[item], shape.atoms * shape.atoms * volume(shape.lags()), T(0));
    std::fill_n(task.products[item], shape.atoms * window_size, T(0));
    std::vector<double> uses(shape.atoms), sizes(shape.atoms);
    for (Index signal = 0; signal < task.signal_count; ++signal) {
      list_nonzeros(terms, task.values[item] + signal * shape.atoms * volume(shape.positions()), shape);
      add_pairs(task.gram[item], terms, shape);
      const T* residual = task.residuals[item] + signal * shape.channels * volume(shape.size);
      for (const Coefficient<T>& term : terms) {
        uses[term.atom] += 1;
        sizes[term.atom] += std::abs(term.value);
        T* products = task.products[item] + term.atom * window_size;
        const Point low = term.position - margin;
        for_shared_rows({low, low + task.window}, shape, [&](Index own, Index at, Index length) {
          add_scaled(products + own, term.value, residual + at, length);
        });
      }
    }
    std::copy(uses.begin(), uses.end(), task.uses[item]);
    std::copy(sizes.begin(), sizes.end(), task.sizes[item]);
  }
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(ConvSynthesisTask)
JAXDICT_DEFINE_KERNEL(ConvStatisticsTask)
