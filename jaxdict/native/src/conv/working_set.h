// The lasso on a few of a tile's coefficients, with all the others held as they are.
#pragma once

#include "../rounding.h"
#include "banded.h"
#include "patch.h"

JAXDICT_BEGIN_TARGET

// One signal's settings, in the units of its scaled entries and the unit atoms.
template <class T>
struct Settings {
  const T *l1, *l2;  // For each atom.
  T tolerance;       // The share of `l1` by which a correlation may miss its optimality condition.
  bool positive;
};

template <class T>
class WorkingSet {
 public:
  struct Member : Coefficient<T> {
    Index offset;
    T l1, l2;
    T curvature;
    T allowance;  // How far it may miss its optimality condition, by the tolerance and by rounding.
    int rest = 0;  // Sweeps to sit out, since it was all but optimal.
  };

  WorkingSet(const ConvShape& shape, Patch<T>& patch) : shape_(shape), patch_(patch) {}

  const std::vector<Member>& members() const { return members_; }

  void reset(const Settings<T>& settings) {
    settings_ = settings;
    members_.clear();
  }

  // Returns how many times its allowance the coefficient is from optimal. A zero joins only if that is over 1.
  T offer(const Coefficient<T>& coefficient) {
    const Index atom = coefficient.atom, offset = patch_.offset(coefficient.position);
    const T l1 = settings_.l1[atom], l2 = settings_.l2[atom];
    // A code that has run away must not excuse itself.
    const T size = std::min(patch_.magnitude_at(atom, offset), kMaxGrowth * std::sqrt(T(patch_.atom_size())));
    const T allowance = settings_.tolerance * l1 + 2 * kEpsilon<T> * (size + l1) + std::numeric_limits<T>::min();
    const Member member{coefficient, offset, l1, l2, patch_.squared_norm(atom, offset) + l2, allowance};
    if (!(member.curvature > kEpsilon<T> * kEpsilon<T>)) return 0;  // The mask has left only rounding error of it.
    const T miss = violation(member, descent(member)) / allowance;
    if (miss > 1 || member.value != 0) members_.push_back(member);
    return miss;
  }

  // Lowers every violation to `goal` times its allowance, or takes at most `sweeps` trying. Returns how many it took.
  // Once they have cost as much as an exact solve would, that takes over.
  Index solve(T goal, Index sweeps, Index seed) {
    state_ = seed;
    for (std::size_t i = members_.size(); i > 1; --i) std::swap(members_[i - 1], members_[random() % i]);
    Index exact_after = sweeps + 1;
    for (Index taken = 1; taken <= sweeps; ++taken) {
      if (sweep(taken == 1 || taken == sweeps ? 1 : kRelaxation, goal) <= goal) return taken;
      if (taken == kFirstSweeps) exact_after = taken + cost_of_exact_solve();
      if (taken >= exact_after) {
        solve_exactly();
        return taken;
      }
    }
    return sweeps;
  }

 private:
  static constexpr Index kFirstSweeps = 3, kMaxDropped = 256;
  static constexpr T kRelaxation = 1.6;

  std::uint32_t random() {
    state_ = state_ * 6364136223846793005u + 1442695040888963407u;
    return state_ >> 32;
  }

  // The negative gradient of the objective's smooth part.
  T descent(const Member& member) const {
    return patch_.correlation(member.atom, member.offset) - member.l2 * member.value;
  }

  T violation(const Member& member, T descent) const {
    if (member.value != 0) return std::abs(descent - std::copysign(member.l1, member.value));
    return (settings_.positive ? descent : std::abs(descent)) - member.l1;
  }

  void move(Member& member, T value) {
    if (value != member.value) patch_.subtract(member.atom, member.offset, value - member.value);
    member.value = value;
  }

  // Coordinate descent. Any over-relaxation under 2 still lowers the objective. Returns the worst violation met.
  T sweep(T relaxation, T goal) {
    T worst = 0;
    for (Member& member : members_) {
      if (member.rest-- > 0) continue;
      const T slope = descent(member), step = relaxation / member.curvature;
      const T miss = violation(member, slope) / member.allowance;
      worst = std::max(worst, miss);
      if (miss < T(0.3) * goal) {
        member.rest = 3;
        continue;
      }
      const T above = member.value + step * (slope - member.l1), below = member.value + step * (slope + member.l1);
      move(member, std::max(above, T(0)) + (settings_.positive ? 0 : std::min(below, T(0))));
    }
    return worst;
  }

  // Lists the non-zeros in order of position, and for each the first that it can overlap.
  void order_support() {
    support_.clear();
    for (Member& member : members_) {
      if (member.value != 0) support_.push_back(&member);
    }
    std::sort(support_.begin(), support_.end(), [](const Member* a, const Member* b) {
      return std::pair(a->offset, a->atom) < std::pair(b->offset, b->atom);
    });
    const Index reach = patch_.offset(shape_.reach()) - patch_.offset({});
    firsts_.clear();
    Index first = 0;
    for (const Member* member : support_) {
      while (support_[first]->offset < member->offset - reach) ++first;
      firsts_.push_back(first);
    }
  }

  // As a number of sweeps.
  Index cost_of_exact_solve() {
    order_support();
    const double rows = patch_.rows().size(), vectors = patch_.atom_size() / kLanes<T>;
    double cost = 0;
    for (std::size_t i = 0; i < support_.size(); ++i) {
      const double band = i - firsts_[i];
      cost += band * (20 + band / 8 + 4 * rows + vectors);
    }
    return cost / ((members_.size() + 1) * (30 + 5 * vectors));
  }

  // Newton's method on the support, whose neighbouring shifts can be too nearly parallel for sweeps. A coefficient that
  // reaches zero stays there, and the direction is bent by its column of the inverse Hessian.
  void solve_exactly() {
    order_support();
    const Index size = support_.size();
    // The ridge turns a singular direction into a long step, which ends by dropping a coefficient.
    const double ridge = std::max<double>(kEpsilon<T> / 16, 1e-12);
    factor_.clear();
    direction_.resize(size);
    values_.resize(size);
    for (Index i = 0; i < size; ++i) {
      const Member& member = *support_[i];
      const auto entry = [&](Index j) {
        return patch_.product(member, *support_[j]) + (j == i ? member.l2 + ridge * member.curvature : 0);
      };
      factor_.append(firsts_[i], entry, ridge * member.curvature);
      direction_[i] = descent(member) - std::copysign(member.l1, member.value);
      values_[i] = member.value;
    }
    factor_.solve(direction_.data());

    columns_.clear();
    for (Index dropped = 0; dropped < std::min(size, kMaxDropped); ++dropped) {
      double length = 1;
      Index blocking = -1;
      for (Index i = 0; i < size; ++i) {
        if (values_[i] * direction_[i] < 0 && -values_[i] / direction_[i] < length) {
          length = -values_[i] / direction_[i];
          blocking = i;
        }
      }
      for (Index i = 0; i < size; ++i) {
        const double moved = values_[i] + length * direction_[i];
        values_[i] = moved * values_[i] > 0 && i != blocking ? moved : 0;
        direction_[i] *= 1 - length;
      }
      if (blocking < 0) break;

      columns_.resize((dropped + 1) * size);
      double* column = &columns_[dropped * size];
      column[blocking] = 1;
      factor_.solve(column, blocking);
      for (const double* earlier = columns_.data(); earlier < column; earlier += size) {
        add_scaled(column, -earlier[blocking], earlier, size);
      }
      if (!(column[blocking] > 0)) break;
      const double scale = 1 / std::sqrt(column[blocking]);
      for (Index i = 0; i < size; ++i) column[i] *= scale;
      add_scaled(direction_.data(), -direction_[blocking] * scale, column, size);
    }
    for (Index i = 0; i < size; ++i) move(*support_[i], values_[i]);
  }

  const ConvShape shape_;
  Patch<T>& patch_;
  Settings<T> settings_{};
  std::vector<Member> members_;
  std::uint64_t state_ = 0;

  std::vector<Member*> support_;
  std::vector<Index> firsts_;
  BandedCholesky factor_;
  std::vector<double> direction_, values_, columns_;
};

JAXDICT_END_TARGET
