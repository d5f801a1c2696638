"""The methods as their formulas state them, in slow float64 NumPy."""

import numpy as np
from scipy.optimize import nnls


def widen(*arrays):
    return (np.asarray(a, np.result_type(a, np.float64)) for a in arrays)


def omp(D, x, sparsity, max_residual=0.0, positive=False, order_recursive=False):
    D, x = widen(D, x)

    def refit(support, positive):
        z = np.zeros(len(D), x.dtype)
        z[support] = nnls(D[support].T, x)[0] if positive else np.linalg.lstsq(D[support].T, x)[0]
        return z

    z = np.zeros(len(D), x.dtype)
    while np.count_nonzero(z) < sparsity and np.linalg.norm(x - z @ D) > max_residual:
        support = list(np.flatnonzero(z))
        scores = D.conj() @ (x - z @ D) / np.linalg.norm(D, axis=1)
        scores = scores if positive else np.abs(scores)
        helpful = np.flatnonzero(scores > 1e-9 * np.linalg.norm(x))
        if not len(helpful):
            break
        if order_recursive:
            best = min(helpful, key=lambda k: np.linalg.norm(x - refit([*support, k], False) @ D))
        else:
            best = scores.argmax()
        z = refit([*support, best], positive)
    return z


def ksvd_sweep(D, Z, X, exact):
    D, Z, X = (a.copy() for a in widen(D, Z, X))
    for k in range(len(D)):
        users = Z[:, k] != 0
        if users.any():
            lacking = X[users] - Z[users] @ D + np.outer(Z[users, k], D[k])
            atom = np.linalg.svd(lacking)[2][0] if exact else Z[users, k].conj() @ lacking
            D[k] = atom / np.linalg.norm(atom)
            Z[users, k] = lacking @ D[k].conj()
    return D
