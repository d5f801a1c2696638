// One sweep of block coordinate descent over the atoms, as in updates/sweep.py.

#include "simd.h"

JAXDICT_BEGIN_TARGET

template <class T>
void run(const SweepTask<T>& task, Queue& queue) {
  const Index atoms = task.atoms, features = task.features;
  Scratch<T> changes(atoms * features);
  for (Index item, end; queue.take(item, end);) {
    for (Index atom = 0; atom < atoms; ++atom) {
      const T *old = task.dictionary[item] + atom * features, *gram = task.gram[item] + atom * atoms;
      T* fresh = task.updated[item] + atom * features;
      std::copy_n(task.neg_gradient[item] + atom * features, features, fresh);
      subtract_rows(fresh, gram, changes.data(), atom, features);
      const T rate = *task.step_size[item] / gram[atom];
      for (Index f = 0; f < features; ++f) fresh[f] = old[f] + rate * fresh[f];
      for (Index f = 0; task.positive && f < features; ++f) fresh[f] = std::max(fresh[f], T(0));
      const bool moves = gram[atom] > 0 && normalise(fresh, features);
      for (Index f = 0; f < features; ++f) {
        fresh[f] = moves ? fresh[f] : old[f];
        changes[atom * features + f] = fresh[f] - old[f];
      }
    }
  }
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(SweepTask)
