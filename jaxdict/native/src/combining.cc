// Estimates each patch of a group from the others, as in restore/combining.py.
//
// Every matrix has a column for each member, and is padded with zeros to whole vectors and whole blocks of rows.

#include "simd.h"

JAXDICT_BEGIN_TARGET

constexpr Index kRows = 4;  // With three vectors of each, the sums and their operands fill 16 registers.

template <Index kVectors, bool kAdd, class T, class Left>
inline void multiply_columns(T* out, Left left, const T* right, Index rows, Index depth, Index width) {
  for (Index row = 0; row < rows; row += kRows, out += kRows * width) {
    Vector<T> sums[kRows][kVectors];
    for (Index r = 0; r < kRows; ++r) {
      for (Index v = 0; v < kVectors; ++v) sums[r][v] = kAdd ? load(out + r * width + v * kLanes<T>) : Vector<T>{};
    }
    for (Index inner = 0; inner < depth; ++inner) {
      for (Index r = 0; r < kRows; ++r) {
        const T factor = left(row + r, inner);
        for (Index v = 0; v < kVectors; ++v) sums[r][v] += factor * load(right + inner * width + v * kLanes<T>);
      }
    }
    for (Index r = 0; r < kRows; ++r) {
      for (Index v = 0; v < kVectors; ++v) store(out + r * width + v * kLanes<T>, sums[r][v]);
    }
  }
}

// out = left × right, or out += that. `left(row, column)` gives an entry.
template <bool kAdd, class T, class Left>
inline void multiply(T* out, Left left, const T* right, Index rows, Index depth, Index width) {
  for (Index first = 0; first < width;) {
    const Index remaining = (width - first) / kLanes<T>, vectors = remaining == 4 ? 2 : std::min<Index>(remaining, 3);
    if (vectors == 3) multiply_columns<3, kAdd>(out + first, left, right + first, rows, depth, width);
    if (vectors == 2) multiply_columns<2, kAdd>(out + first, left, right + first, rows, depth, width);
    if (vectors == 1) multiply_columns<1, kAdd>(out + first, left, right + first, rows, depth, width);
    first += vectors * kLanes<T>;
  }
}

template <class T>
class Combiner {
 public:
  Combiner(Index group, Index features)
      : group_(group), features_(features), rows_(round_up(group, kRows)), width_(round_up(rows_, kLanes<T>)),
        patches_(round_up(features, kRows) * width_), matrix_(rows_ * width_), factors_(rows_ * kRows),
        noise_(width_), sums_(width_), weights_(width_), numbers_(width_) {
    std::iota(numbers_.data(), numbers_ + width_, T(0));
  }

  // `offsets` is padded to whole blocks of rows.
  void add(T* totals, T* weights, const T* guide, const T* noisy, const T* variances, const std::int32_t* members,
           const Index* offsets) {
    form_moments(guide, variances, members, offsets);
    invert();
    form_combinations();
    const auto entry = [=](Index feature, Index member) { return (noisy + members[member])[offsets[feature]]; };
    multiply<false>(patches_.data(), entry, matrix_.data(), round_up(features_, kRows), group_, width_);
    for (Index member = 0; member < group_; ++member) {
      const T weight = weights_[member], *estimate = patches_ + member;
      T* corner = totals + members[member];
      for (Index f = 0; f < features_; ++f) corner[offsets[f]] += weight * estimate[f * width_];
      weights[members[member]] += weight;
    }
  }

 private:
  // The guide's Gram matrix, with the noise on its diagonal.
  void form_moments(const T* guide, const T* variances, const std::int32_t* members, const Index* offsets) {
    T* patches = patches_;
    const Index width = width_, group = group_;
    for (Index f = 0; f < features_; ++f) {
      const T* entries = guide + offsets[f];
      for (Index member = 0; member < group; ++member) patches[f * width + member] = entries[members[member]];
    }
    for (Index f = 0; f < features_; ++f) {
      T* row = patches + f * width;
      Vector<T> total{};
      for (Index i = 0; i < width; i += kLanes<T>) total += members_only(row, i);
      const T mean = reduce<Sum>(total) / group;
      for (Index i = 0; i < width; i += kLanes<T>) store(row + i, is_member(i) ? load(row + i) - mean : Vector<T>{});
    }
    const auto transposed = [=](Index member, Index feature) { return patches[feature * width + member]; };
    multiply<false>(matrix_.data(), transposed, patches, rows_, features_, width);
    T trace = 0;
    for (Index member = 0; member < group; ++member) trace += matrix_[member * (width + 1)];
    const T floor = kLeastRidge * kEpsilon<T> * trace + kLeastVariance;
    std::fill_n(noise_.data(), width, T(0));
    for (Index member = 0; member < group; ++member) noise_[member] = variances[members[member]];
    for (Index row = 0; row < rows_; ++row) matrix_[row * (width + 1)] += std::max(noise_[row], floor);
  }

  // Gauss-Jordan elimination in place, a block of pivots at a time.
  void invert() {
    T *matrix = matrix_, *factors = factors_;
    const Index width = width_;
    for (Index first = 0; first < rows_; first += kRows) {
      T* block = matrix + first * width;
      for (Index row = 0; row < rows_; ++row) {
        if (row / kRows == first / kRows) {
          std::fill_n(factors + row * kRows, kRows, T(0));
        } else {
          std::memcpy(factors + row * kRows, matrix + row * width + first, kRows * sizeof(T));
          std::fill_n(matrix + row * width + first, kRows, T(0));
        }
      }
      for (Index pivot = 0; pivot < kRows; ++pivot) {
        T column[kRows];
        for (Index r = 0; r < kRows; ++r) column[r] = block[r * width + first + pivot];
        const T scale = 1 / column[pivot];
        for (Index i = 0; i < width; i += kLanes<T>) {
          const auto at_pivot = load(numbers_ + i) == T(first + pivot);
          const Vector<T> scaled = (at_pivot ? Vector<T>{} + 1 : load(block + pivot * width + i)) * scale;
          for (Index r = 0; r < kRows; ++r) {
            T* entries = block + r * width + i;
            store(entries, r == pivot ? scaled : (at_pivot ? Vector<T>{} : load(entries)) - column[r] * scaled);
          }
        }
      }
      const auto factor = [=](Index row, Index pivot) { return -factors[row * kRows + pivot]; };
      multiply<true>(matrix, factor, block, rows_, kRows, width);
    }
  }

  // Turns the inverse into the combinations, one in each column, and finds their weights.
  void form_combinations() {
    Vector<T> total{};
    for (Index i = 0; i < width_; i += kLanes<T>) {
      Vector<T> sum{};
      for (Index row = 0; row < group_; ++row) sum += load(matrix_ + row * width_ + i);
      store(sums_ + i, sum);
      total += sum;
    }
    const T scale = 1 / reduce<Sum>(total);
    for (Index i = 0; i < width_; i += kLanes<T>) {
      const Vector<T> shares = scale * load(sums_ + i), noise = load(noise_ + i), numbers = load(numbers_ + i);
      Vector<T> squares{};
      for (Index row = 0; row < group_; ++row) {
        T* entries = matrix_ + row * width_ + i;
        Vector<T> combination = (sums_[row] * shares - load(entries)) * noise;
        combination = numbers == T(row) ? combination + 1 : combination;
        store(entries, combination);
        squares += combination * combination;
      }
      store(weights_ + i, 1 / squares);
    }
  }

  auto is_member(Index first) const { return load(numbers_ + first) < T(group_); }
  Vector<T> members_only(const T* row, Index first) const { return is_member(first) ? load(row + first) : Vector<T>{}; }

  static constexpr T kLeastRidge = 8, kLeastVariance = 1e-20;  // As in restore/combining.py.
  const Index group_, features_, rows_, width_;
  Scratch<T> patches_, matrix_, factors_, noise_, sums_, weights_, numbers_;
};

template <class T>
void run(const CombiningTask<T>& task, Queue& queue) {
  Combiner<T> combiner(task.group, task.features);
  std::vector<Index> offsets(round_up(task.features, kRows));
  for (Index item, end; queue.take(item, end);) {
    std::fill_n(task.totals[item], task.size, T(0));
    std::fill_n(task.weights[item], task.size, T(0));
    std::copy_n(task.offsets[item], task.features, offsets.begin());
    const auto [first_entry, last_entry] = span(task.offsets[item], task.features);
    for (Index reference = 0; reference < task.references; ++reference) {
      const std::int32_t* members = task.members[item] + reference * task.group;
      if (members[0] < 0) continue;
      const auto [first, last] = span(members, task.group);
      require(first >= 0 && first_entry >= 0 && last + last_entry < task.size, "a patch reaches outside the signal");
      combiner.add(task.totals[item], task.weights[item], task.guide[item], task.noisy[item], task.variances[item],
                   members, offsets.data());
    }
  }
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(CombiningTask)
