// Vectors of the instruction set's width, and the few loops built on them.
#pragma once

#include "target.h"

JAXDICT_BEGIN_TARGET

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T>
using Vector = typename VectorOf<T, kVectorBytes>::type;
template <class T>
constexpr Index kLanes = kVectorBytes / sizeof(T);
template <class T>
constexpr T kEpsilon = std::numeric_limits<T>::epsilon();

template <class T>
inline Vector<T> load(const T* from) {
  Vector<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
inline void store(T* to, Vector<T> vector) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class V>
inline V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
inline V magnitude(V vector) {
  using Bits = decltype(vector < vector);
  return V(Bits(vector) & ~Bits(-V{}));
}

struct Sum {
  template <class V>
  static V of(V a, V b) { return a + b; }
};
struct Largest {
  template <class V>
  static V of(V a, V b) { return larger(a, b); }
};

// Combines a vector's lanes by halving it.
template <class Combine, class V>
inline auto reduce(V vector) {
  using T = std::decay_t<decltype(vector[0])>;
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return Combine::of(T(vector[0]), T(vector[1]));
  } else {
    typename VectorOf<T, sizeof(V) / 2>::type halves[2];
    std::memcpy(halves, &vector, sizeof vector);
    return reduce<Combine>(Combine::of(halves[0], halves[1]));
  }
}

template <class T>
inline T dot(const T* a, const T* b, Index size) {
  Vector<T> sums{};
  Index i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>) sums += load(a + i) * load(b + i);
  T total = reduce<Sum>(sums);
  for (; i < size; ++i) total += a[i] * b[i];
  return total;
}

template <class T>
inline void add_scaled(T* to, T factor, const T* from, Index size) {
  Index i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>) store(to + i, load(to + i) + factor * load(from + i));
  for (; i < size; ++i) to[i] += factor * from[i];
}

// to -= the sum of `count` rows, each times its factor. They are the `chosen` ones, or else the first.
template <class T>
inline void subtract_rows(T* to, const T* factors, const T* rows, Index count, Index size,
                          const Index* chosen = nullptr) {
  constexpr Index kBlock = 4;
  const auto row = [=](Index i) { return rows + (chosen ? chosen[i] : i) * size; };
  Index first = 0;
  for (; first + kBlock * kLanes<T> <= size; first += kBlock * kLanes<T>) {
    Vector<T> block[kBlock];
    for (Index v = 0; v < kBlock; ++v) block[v] = load(to + first + v * kLanes<T>);
    for (Index i = 0; i < count; ++i) {
      for (Index v = 0; v < kBlock; ++v) block[v] -= factors[i] * load(row(i) + first + v * kLanes<T>);
    }
    for (Index v = 0; v < kBlock; ++v) store(to + first + v * kLanes<T>, block[v]);
  }
  for (Index i = 0; first < size && i < count; ++i) add_scaled(to + first, -factors[i], row(i) + first, size - first);
}

// Returns false if the vector has no direction.
template <class T>
inline bool normalise(T* vector, Index size) {
  const T norm = std::sqrt(dot(vector, vector, size));
  for (Index i = 0; i < size; ++i) vector[i] /= norm;
  return norm > 0 && std::isfinite(norm);
}

// Finds the first of the highest positive scores in a row, a vector at a time.
// Scores are compared as integers, which keeps the order of positive numbers and is much quicker.
template <class T>
class BestScore {
 public:
  BestScore() {
    std::decay_t<decltype(next_[0])> ranks[kLanes<T>];
    for (Index lane = 0; lane < kLanes<T>; ++lane) ranks[lane] = kFirst - lane;
    std::memcpy(&next_, ranks, sizeof ranks);
  }

  void offer(Vector<T> scores) {
    const Bits raised = larger(Bits(scores), best_);
    ranks_ = raised == best_ ? ranks_ : next_;
    best_ = raised;
    next_ -= std::int32_t(kLanes<T>);
  }

  // The position, or -1 if no score was positive or the best lies past `count`.
  Index position(Index count) const {
    const Index position = kFirst - reduce<Largest>(best_ == reduce<Largest>(best_) ? ranks_ : Bits{});
    return position < count ? position : -1;
  }

 private:
  using Bits = decltype(Vector<T>{} < Vector<T>{});
  static constexpr std::int32_t kFirst = INT32_MAX;  // Ranks count down, so that ties go to the first.
  Bits best_{}, ranks_{}, next_{};
};

// Uninitialised working memory that starts on a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(Index size) : data_(static_cast<T*>(::operator new(size * sizeof(T), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }
  operator T*() const { return data_; }
  T* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
};

JAXDICT_END_TARGET
