"""Large dictionaries need no Gram matrix, and what cannot fit is refused at once."""

import jax
import numpy as np
import pytest
from helpers import KEY, close, normal, unit

import jaxdict as jd


def described(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def test_ksvd_with_32768_atoms_plans_for_under_6_gb():
    learner = jd.Alternating(jd.OMP(32), jd.KSVD())
    learn = jax.jit(lambda D, X: jd.fit(learner, learner.init(D), X, key=KEY, steps=2))
    compiled = learn.lower(described(32768, 768), described(65536, 768)).compile()
    assert "32768,32768" not in compiled.as_text() and compiled.memory_analysis().temp_size_in_bytes < 3e9


@pytest.mark.parametrize("coder", [jd.OMP(2), jd.Lasso(1e-3)], ids=lambda coder: type(coder).__name__)
def test_coding_past_the_limit_of_the_gram_matrix(coder):
    D = unit(normal(0, 9000, 96))
    X = 2 * D[[5, 8999]] - D[[4000, 17]]
    close(jd.encode(coder, D, X).dense()[[0, 1, 0, 1], [5, 8999, 4000, 17]], [2, 2, -1, -1], 2e-3)


@pytest.mark.parametrize(
    ("call", "atoms", "advice"),
    [
        (lambda D, X: jd.encode(jd.OMP(2), D, X).dense(), 10**5, "4,000.0 GB.*use decode"),
        (lambda D, X: jd.encode(jd.Lasso(1), D, X), 10**5, "4,000.0 GB.*fewer signals"),
        (lambda D, X: jd.posterior(jd.SparseBayes(), D, X), 10**5, "12,000.0 GB.*set sparsity"),
        (lambda D, X: jd.Alternating(jd.OMP(2), jd.MOD()).init(D), 10**6, "12,000.0 GB.*use KSVD"),
        (lambda D, X: jd.Alternating(jd.OMP(2), jd.BlockDescent()).init(D), 10**6, "12,000.0 GB.*use KSVD"),
        (lambda D, X: jd.patches.extract(X, 10**5), 1, "GB.*larger stride"),
    ],
    ids=["dense", "lasso", "posterior", "mod", "block-descent", "patches"],
)
def test_what_cannot_fit_is_refused_with_its_size(call, atoms, advice):
    with pytest.raises(jd.TooLargeError, match=advice):
        jax.eval_shape(call, described(atoms, 4), described(10**7, 4))


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_host_arrays_give_the_same_codes(order):
    D, X = normal(0, 8, 64), normal(1, 1000, 64)
    codes = jd.encode(jd.OMP(2), D, np.tile(X, (140, 1)).copy(order))
    close(codes.values[-1000:], jd.encode(jd.OMP(2), D, X).values)
