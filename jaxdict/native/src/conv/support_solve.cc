// Solves a system with the convolutional lasso's Hessian on a code's support, for derivatives. It takes conjugate
// gradients over the non-zeros alone, and stops as _core/conjugate_gradients.py does.

#include "patch.h"

JAXDICT_BEGIN_TARGET

constexpr Index kMaxSteps = 5000;  // As in conv/lasso_tangent.py.

template <class T>
void run(const ConvSupportTask<T>& task, Queue& queue) {
  const ConvShape& shape = task.shape;
  const Point positions = shape.positions();
  Patch<T> patch(shape, shape.size);
  std::vector<Coefficient<T>> terms;
  for (Index item, end; queue.take(item, end);) {
    patch.set_atoms(task.atoms[item]);
    patch.place({{}, shape.size}, task.mask ? task.mask[item] : nullptr);
    list_nonzeros(terms, task.values[item], shape);
    const Index size = terms.size();
    std::vector<double> solution(size), residual(size), image(size);
    for (Index i = 0; i < size; ++i) residual[i] = task.right[item][terms[i].index(positions)];
    const double scale = std::sqrt(dot(residual.data(), residual.data(), size));
    for (Index i = 0; i < size && scale != 0; ++i) residual[i] /= scale;

    std::vector<double> direction = residual;
    double unsolved = scale != 0;  // The residual's squared norm.
    for (Index step = 0; step < kMaxSteps && unsolved > 16 * kEpsilon<T> * kEpsilon<T>; ++step) {
      patch.clear();
      for (Index i = 0; i < size; ++i) patch.subtract(terms[i].atom, patch.offset(terms[i].position), -direction[i]);
      for (Index i = 0; i < size; ++i) {
        const Index atom = terms[i].atom;
        image[i] = patch.correlation(atom, patch.offset(terms[i].position)) + task.l2[item][atom] * direction[i];
      }
      const double curvature = dot(direction.data(), image.data(), size);
      if (!(curvature > kEpsilon<T> / 16 * dot(direction.data(), direction.data(), size))) break;  // A null direction.
      add_scaled(solution.data(), unsolved / curvature, direction.data(), size);
      add_scaled(residual.data(), -unsolved / curvature, image.data(), size);
      const double before = std::exchange(unsolved, dot(residual.data(), residual.data(), size));
      for (Index i = 0; i < size; ++i) direction[i] = residual[i] + unsolved / before * direction[i];
    }
    std::fill_n(task.solution[item], shape.atoms * volume(positions), T(0));
    for (Index i = 0; i < size; ++i) task.solution[item][terms[i].index(positions)] = scale * solution[i];
  }
}

JAXDICT_END_TARGET

JAXDICT_DEFINE_KERNEL(ConvSupportTask)
