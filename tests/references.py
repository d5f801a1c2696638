"""The methods as their formulas state them, in slow float64 NumPy."""

import itertools

import numpy as np
from scipy.optimize import brentq, linprog, nnls


def widen(*arrays):
    return (np.asarray(a, np.result_type(a.dtype, np.float64)) for a in arrays)


def omp(D, x, sparsity, max_residual=0.0, positive=False, order_recursive=False):
    D, x = widen(D, x)

    def refit(support, positive):
        z = np.zeros(len(D), x.dtype)
        z[support] = nnls(D[support].T, x, maxiter=10**4)[0] if positive else np.linalg.lstsq(D[support].T, x)[0]
        return z

    z = np.zeros(len(D), x.dtype)
    for _ in range(10 * sparsity):
        support = list(np.flatnonzero(z))
        scores = D.conj() @ (x - z @ D) / np.maximum(np.linalg.norm(D, axis=1), 1e-300)
        scores = scores if positive else np.abs(scores)
        helpful = np.flatnonzero((scores > 1e-13 * np.linalg.norm(x)) & (z == 0))
        if not len(helpful) or len(support) == sparsity or np.linalg.norm(x - z @ D) <= max_residual:
            break
        if order_recursive:
            best = min(helpful, key=lambda k: np.linalg.norm(x - refit([*support, k], False) @ D))
        else:
            best = helpful[scores[helpful].argmax()]
        z = refit([*support, best], positive)
    return z


def ksvd_sweep(D, Z, X, exact, positive=False):
    D, Z, X = (a.copy() for a in widen(D, Z, X))
    for k in range(len(D)):
        users = Z[:, k] != 0
        if users.any():
            lacking = X[users] - Z[users] @ D + np.outer(Z[users, k], D[k])
            atom = np.linalg.svd(lacking)[2][0] if exact else Z[users, k].conj() @ lacking
            atom = np.maximum(atom, 0) if positive else atom
            D[k] = atom / np.linalg.norm(atom)
            Z[users, k] = lacking @ D[k].conj()
    return D


def relative_gaps(D, X, Z, l1, l2=0.0, positive=False, groups=None):
    """The duality gap over the objective for each signal, with the l2 term as extra features."""
    D, X, Z = widen(D, X, Z)
    D, X = np.hstack([D, l2**0.5 * np.eye(len(D))]), np.hstack([X, np.zeros_like(Z)])
    members = np.eye(len(D)) if groups is None else np.unique(groups) == np.array(groups)[:, None]
    residuals = X - Z @ D
    pull = residuals @ D.conj().T
    pull = np.sqrt(np.abs(np.maximum(pull, 0) if positive else pull) ** 2 @ members).max(1)
    dual_point = residuals * (l1 / np.maximum(pull, l1))[:, None]
    primal = 0.5 * np.sum(np.abs(residuals) ** 2, 1) + l1 * np.sqrt(np.abs(Z) ** 2 @ members).sum(1)
    return 1 - np.sum((dual_point.conj() * X).real - 0.5 * np.abs(dual_point) ** 2, 1) / primal


def block_sweep(D, A, B, step_size=1.0, positive=False):
    D = D.copy()
    for j in np.flatnonzero(A.diagonal()):
        atom = D[j] + step_size * (B[j] - A[j] @ D) / A[j, j]
        atom = np.maximum(atom, 0) if positive else atom
        D[j] = atom / np.linalg.norm(atom)
    return D


def sparse_bayes(D, x, priors, noise, steps, fixed_point, learn_noise):
    """The mean, variances, priors, noise variance and covariance of `x`, by the atoms × atoms form."""
    for step in range(steps + 1):
        covariance = np.linalg.inv(D @ D.conj().T / noise + np.diag(1 / priors))
        mean, variances = x @ D.conj().T @ covariance / noise, covariance.diagonal().real
        if step == steps:
            return mean, variances, priors, noise, noise * np.eye(len(x)) + (D.conj().T * priors) @ D
        shares, misfit = 1 - variances / priors, np.sum(np.abs(x - mean @ D) ** 2)
        if learn_noise:
            noise = misfit / (len(x) - shares.sum()) if fixed_point else (misfit + noise * shares.sum()) / len(x)
        priors = np.abs(mean) ** 2 / shares if fixed_point else np.abs(mean) ** 2 + variances


def lasso(D, x, l1, l2=0.0, positive=False):
    """By its dual, a least-distance problem, which Lawson and Hanson reduce to non-negative least squares."""
    D, x, l1 = *widen(D, x), np.broadcast_to(l1, len(D))
    D, x = np.hstack([D, l2**0.5 * np.eye(len(D))]), np.r_[x, np.zeros(len(D))]
    norms, size = np.linalg.norm(D, axis=1), np.linalg.norm(x)
    useful = np.flatnonzero(norms * size > l1)
    z = np.zeros(len(D))
    if not len(useful):
        return z
    signs = np.array([1] if positive else [1, -1])
    atoms = np.vstack([sign * D[useful] / norms[useful, None] for sign in signs])
    excess = atoms @ x / size - np.tile(l1[useful] / (size * norms[useful]), len(signs))
    weights = nnls(np.vstack([atoms.T, excess]), np.r_[np.zeros_like(x), 1], maxiter=10**5)[0]
    z[useful] = signs @ weights.reshape(len(signs), -1) / (1 - excess @ weights) * size / norms[useful]
    return z


def matching_pursuit(D, x, steps, positive=False):
    D, x = widen(D, x)
    norms, z = np.linalg.norm(D, axis=1), np.zeros(len(D), x.dtype)
    for _ in range(steps):
        scores = D.conj() @ (x - z @ D) / norms
        scores = np.maximum(scores, 0) if positive else scores
        best = np.abs(scores).argmax()
        z[best] += scores[best] / norms[best]
    return z


def simplex(D, x):
    """The point of least norm in the hull of `D − x`, which Wolfe reduces to non-negative least squares."""
    D, x = widen(D, x)
    size = np.linalg.norm(D - x, axis=1).min() or 1
    weights = nnls(np.vstack([(D - x).T / size, np.ones(len(D))]), np.r_[0 * x, 1], maxiter=10**5)[0]
    return weights / weights.sum()


def basis_pursuit(D, x, max_residual, positive=False):
    """A linear programme if it is exact, and otherwise the lasso with the right residual. None if nothing fits."""
    D, x = widen(D, x)
    if np.linalg.norm(x) <= max_residual:
        return np.zeros(len(D))
    if max_residual == 0:
        atoms = D if positive else np.vstack([D, -D])
        z = linprog(np.ones(len(atoms)), A_eq=atoms.T, b_eq=x).x
        return z if positive or z is None else z[: len(D)] - z[len(D) :]

    def excess(log_l1):
        return np.linalg.norm(x - lasso(D, x, np.exp(log_l1), 0, positive) @ D) - max_residual

    top = np.log(np.abs(D @ x).max())
    return None if excess(top - 40) > 0 else lasso(D, x, np.exp(brentq(excess, top - 40, top)), 0, positive)


def group_pass(noisy, variance, guide, patch, starts, radius, size):
    """For pictures with their channels last. Each reference's `size` nearest patches are estimated from one another."""
    noisy, variance, guide = widen(noisy, variance, guide)
    sums, weights = np.zeros((2, *noisy.shape))

    def at(corner):
        return tuple(slice(start, start + side) for start, side in zip(corner, patch, strict=True))

    for reference in itertools.product(*starts):
        limits = zip(reference, noisy.shape, patch, strict=False)
        near = (range(max(start - radius, 0), min(start + radius, length - side) + 1) for start, length, side in limits)
        members = sorted(itertools.product(*near), key=lambda c: np.sum((guide[at(c)] - guide[at(reference)]) ** 2))
        for channel in range(noisy.shape[-1]):
            windows = [(*at(corner), channel) for corner in members[:size]]
            G, Y, V = (np.stack([array[window].ravel() for window in windows]) for array in (guide, noisy, variance))
            # Least squares with rows that sum to 1, by a Lagrange multiplier.
            ones = np.ones((size, 1))
            system = np.block([[G @ G.T + np.diag(V.sum(1)), ones], [ones.T, 0]])
            combinations = np.linalg.solve(system, np.vstack([G @ G.T, ones.T]))[:size].T
            for window, row in zip(windows, combinations, strict=True):
                sums[window] += (row @ Y).reshape(patch) / (row @ row)
                weights[window] += 1 / (row @ row)
    return sums / weights


def convolution_matrix(D, size):
    """A flattened row for each atom at each position, in the order of a dense convolutional code."""
    positions = np.subtract(size, D.shape[1:]) + 1
    rows = np.zeros((len(D), *positions, *size), np.result_type(D, float))
    for place in np.ndindex(*positions):
        rows[:, *place, *(slice(start, start + width) for start, width in zip(place, D.shape[1:], strict=True))] = D
    return rows.reshape(-1, np.prod(size))
