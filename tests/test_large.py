"""Large dictionaries need no Gram matrix, and what cannot fit is refused at once."""

import jax
import numpy as np
import pytest
from helpers import KEY, close, normal, slow, unit

import jaxdict as jd


def described(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@pytest.mark.slow
def test_ksvd_with_32768_atoms_plans_for_under_6_gb():
    learner = jd.Alternating(jd.OMP(32), jd.KSVD())
    learn = jax.jit(lambda D, X: jd.fit(learner, learner.init(D), X, key=KEY, steps=2))
    compiled = learn.lower(described(32768, 768), described(65536, 768)).compile()
    assert "32768,32768" not in compiled.as_text() and compiled.memory_analysis().temp_size_in_bytes < 3e9


@pytest.mark.parametrize("coder", [jd.OMP(2), slow(jd.Lasso(1e-3))], ids=lambda coder: type(coder).__name__)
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


LASSO_KSVD = jd.Alternating(jd.Lasso(0.1), jd.KSVD())


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda X: jd.denoise(X, 1, key=KEY), (50_000, 50_000)),
        (lambda X: jd.inpaint(X, X > 0, key=KEY), (1400, 1400, 1400)),
        (lambda X: jd.patches.extract(X.astype(bool), (1, 1)), (50_000, 50_000)),
        (lambda X: jd.sample_dictionary(KEY, X, 4), (3 * 10**9, 1)),
        (lambda X: jd.fit(LASSO_KSVD, LASSO_KSVD.init(X[:2]), X, key=KEY, steps=1, batch_size=8), (3 * 10**9, 1)),
        (lambda X: jd.fit(LASSO_KSVD, LASSO_KSVD.init(X[:1024]), X, key=KEY, steps=1), (4 * 10**6, 4)),
    ],
    ids=["denoise", "inpaint", "patches", "sample", "minibatches", "ksvd"],
)
def test_what_32_bits_cannot_number_is_refused(call, shape):
    with pytest.raises(jd.TooLargeError):
        jax.eval_shape(call, described(*shape))
