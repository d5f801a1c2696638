// One sweep of approximate K-SVD: a power step for each atom, over the signals that use it.

#include "simd.h"

JAXDICT_BEGIN_TARGET

template <class T>
class KsvdSweep {
 public:
  KsvdSweep(const KsvdTask<T>& task, Index item)
      : task_(task),
        features_(task.features),
        residuals_(task.scratch[item]),
        mask_(task.mask ? task.mask[item] : nullptr),
        inertia_(task.inertia[item]),
        starts_(task.atoms + 2),
        weights_(features_) {
    std::copy_n(task.residuals[item], task.signals * features_, residuals_);
    group_users(task.indices[item], task.values[item]);
  }

  void update(Index atom, const T* old, T* fresh) {
    const User *begin = users_.data() + starts_[atom], *end = users_.data() + starts_[atom + 1];
    if (!fit_atom(begin, end, inertia_[atom], old, fresh)) {
      std::copy_n(old, features_, fresh);
      return;
    }
    const T overlap = dot(old, fresh, features_);
    for (const User* user = begin; user < end; ++user) {
      T* residual = residuals_ + user->signal * features_;
      if (mask_) {
        refit_masked(*user, old, fresh, residual);
      } else {
        const T value = user->value, refitted = task_.refit ? dot(residual, fresh, features_) + value * overlap : value;
        for (Index f = 0, features = features_; f < features; ++f) residual[f] += value * old[f] - refitted * fresh[f];
      }
    }
  }

 private:
  struct User {
    Index signal;
    T value;
  };

  // A counting sort of the non-zeros by atom.
  void group_users(const std::int32_t* indices, const T* values) {
    const Index entries = task_.signals * task_.slots, atoms = task_.atoms;
    for (Index e = 0; e < entries; ++e) {
      if (values[e] != 0 && indices[e] >= 0 && indices[e] < atoms) ++starts_[indices[e] + 2];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    users_.resize(starts_.back());
    for (Index signal = 0, e = 0; signal < task_.signals; ++signal) {
      for (Index slot = 0; slot < task_.slots; ++slot, ++e) {
        if (values[e] != 0 && indices[e] >= 0 && indices[e] < atoms)
          users_[starts_[indices[e] + 1]++] = {signal, values[e]};
      }
    }
  }

  // The least-squares atom for the users' present coefficients; false if they do not determine one.
  bool fit_atom(const User* begin, const User* end, T inertia, const T* old, T* fresh) {
    constexpr Index kAhead = 8, kLine = 64 / sizeof(T);
    const Index features = features_;
    T* weights = weights_;
    T energy = 0;
    if (begin == end) return false;
    std::fill_n(fresh, features, T(0));
    std::fill_n(weights, features, T(0));
    for (const User* user = begin; user < end; ++user) {
      for (Index f = 0; end - user > kAhead && f < features; f += kLine) {
        __builtin_prefetch(residuals_ + user[kAhead].signal * features + f, 1);
      }
      const T square = user->value * user->value;
      add_scaled(fresh, user->value, residuals_ + user->signal * features, features);
      energy += square;
      if (!mask_) continue;
      const std::uint8_t* observed = mask_ + user->signal * features;
      for (Index f = 0; f < features; ++f) weights[f] += square * T(observed[f]);
    }
    for (Index f = 0; f < features; ++f) {
      fresh[f] = old[f] + fresh[f] / (inertia + (mask_ ? weights[f] + task_.damping * energy : energy));
    }
    for (Index f = 0; task_.positive && f < features; ++f) fresh[f] = std::max(fresh[f], T(0));
    return normalise(fresh, features);
  }

  void refit_masked(User user, const T* old, const T* fresh, T* residual) {
    const Index features = features_;
    const std::uint8_t* observed = mask_ + user.signal * features;
    T* seen = weights_;
    for (Index f = 0; f < features; ++f) {
      residual[f] += user.value * old[f] * T(observed[f]);
      seen[f] = fresh[f] * T(observed[f]);
    }
    const T energy = dot(seen, seen, features);
    const T value = task_.refit && energy > 0 ? dot(residual, seen, features) / energy : user.value;
    add_scaled(residual, -value, seen, features);
  }

  const KsvdTask<T>& task_;
  const Index features_;
  T* residuals_;
  const std::uint8_t* mask_;
  const T* inertia_;
  std::vector<Index> starts_;
  std::vector<User> users_;
  Scratch<T> weights_;
};

template <class T>
void run(const KsvdTask<T>& task, Queue& queue) {
  for (Index item, end; queue.take(item, end);) {
    KsvdSweep<T> sweep(task, item);
    for (Index atom = 0; atom < task.atoms; ++atom) {
      sweep.update(atom, task.dictionary[item] + atom * task.features, task.updated[item] + atom * task.features);
    }
  }
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(KsvdTask)
