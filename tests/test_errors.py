"""Wrong shapes and settings raise a ValueError that names the cause."""

import importlib
import sys

import jax
import numpy as np
import pytest
from helpers import KEY

import jaxdict as jd
from jaxdict.native import library

D, X, IMAGE = np.eye(4), np.ones((6, 4)), np.ones((16, 16))
OMP, FDDL, Y = jd.OMP(2), jd.FDDL(2, 2), np.arange(6) % 2
LEARNER = jd.Alternating(OMP, jd.MOD())
STATE = LEARNER.init(D)


def reconstruct(operator, measurements=IMAGE, noise_std=1, **options):
    return jd.reconstruct(measurements, operator, (16, 16), noise_std, key=KEY, **options)


def fit(X=X, state=STATE, **options):
    return jd.fit(LEARNER, state, X, **{"key": KEY, "steps": 1} | options)


CASES = {
    "sparsity must be an integer of at least 1, got 0": lambda: jd.OMP(0),
    "sparsity must be an integer.*2.5": lambda: jd.OMP(2.5),
    "sparsity sets a shape": lambda: jax.jit(jd.OMP)(2),
    "max_residual must be finite, at least 0, got -1": lambda: jd.OMP(2, -1),
    "max_residual must be one real number": lambda: jd.OMP(2, np.ones(3)),
    "l1 must be finite.*nan": lambda: jd.Lasso(np.nan),
    "l1 must be finite.*-1": lambda: jd.Lasso([1, -1]),
    "l1 must be one number, or have one for each of 4 atoms": lambda: jd.encode(jd.Lasso(np.ones(6)), D, X),
    r"l1 must have a row for each signal of X, shape \(6, 4\)": lambda: jd.encode(jd.Lasso(D), D, X),
    "l1 must be the same for all the atoms of a group": lambda: jd.GroupLasso([1, 2, 3], [0, 0, 1]),
    "a set shares it": lambda: jd.JointLasso(X),
    "validation must be None.*a row for each training signal": lambda: jd.fit(
        jd.Alternating(jd.Lasso(X), jd.MOD()), STATE, X, key=KEY, steps=1, validation=X
    ),
    "a stream cannot use coder settings": lambda: jd.fit_stream(
        jd.Alternating(jd.Lasso(X), jd.MOD()), STATE, [X], key=KEY
    ),
    "OMP cannot start from earlier codes": lambda: jd.encode(OMP, D, X, start=X),
    r"start must hold a code for each signal of X, shape \(6, 4\)": lambda: jd.encode(jd.Simplex(), D, X, start=D),
    "constraint must be a Constraint.*the class NonNegative": lambda: jd.Alternating(
        OMP, jd.MOD(), None, jd.NonNegative
    ),
    "Frozen must pick from the dictionary's 4 atoms": lambda: jd.Alternating(OMP, jd.MOD(), None, jd.Frozen([4])).init(
        D
    ),
    "atoms must be a list of positions": lambda: jd.Frozen(3),
    "non-negative atoms need real": lambda: jd.Alternating(OMP, jd.BlockDescent(positive=True)).init(D * 1j),
    "groups must label all 4 atoms, got 3": lambda: jd.encode(jd.GroupLasso(1, [0, 0, 1]), D, X),
    "optimiser must be": lambda: jd.Gradient(0.1),
    "state was made for another rule": lambda: fit(state=jd.Alternating(OMP, jd.BlockDescent()).init(D)),
    "batch 0 must have shape": lambda: jd.fit_stream(LEARNER, STATE, [X.T], key=KEY),
    "batches held no signals": lambda: jd.fit_stream(LEARNER, STATE, iter([]), key=KEY),
    "rule must be a BayesRule": lambda: jd.SparseBayes(rule="em"),
    "prior_variances must hold one for each of 4": lambda: jd.encode(jd.SparseBayes(prior_variances=[1]), D, X),
    "prior_variances must be finite and at least 0": lambda: jd.SparseBayes(prior_variances=[-1]),
    "bayes must be a SparseBayes": lambda: jd.posterior(OMP, D, X),
    "mask must have the shape of damaged": lambda: jd.inpaint(IMAGE, IMAGE[0], key=KEY),
    "damaged must be finite.*where mask is True": lambda: jd.inpaint(IMAGE * np.nan, IMAGE, key=KEY),
    "mask must be True for some entry": lambda: jd.inpaint(IMAGE, 0 * IMAGE, key=KEY),
    "measurements must have shape": lambda: jd.recover(OMP, D, X, D[:2]),
    "sensing must have shape": lambda: jd.recover(OMP, D, X, D[:, :2]),
    "sensing must have 64 columns": lambda: jd.sense_blocks(IMAGE, D),
    "a row for each of 64 blocks": lambda: jd.recover_blocks(OMP, D, X, D, (16, 16), (2, 2)),
    "eta must be at least 1": lambda: jd.FDDL(2, 2, eta=0.5),
    "labels must be 6 integers from 0 to 1.*got 5": lambda: FDDL.init(KEY, X, [5] * 6),
    "labels must be.*take other labels": lambda: FDDL.init(KEY, X, list("aabbab")),
    r"labels must be.*got shape \(2,\)": lambda: FDDL.init(KEY, X, [0, 1]),
    "X must be real": lambda: FDDL.init(KEY, X * 1j, [0] * 6),
    "batch_size must be None": lambda: jd.fit(FDDL, FDDL.init(KEY, X, Y), X, labels=Y, key=KEY, steps=1, batch_size=2),
    "labels must be a tuple with an entry for each of 2": lambda: jd.MultiView(FDDL).init(KEY, (X, X), Y),
    "D must have 4 atoms, class after class": lambda: jd.fisher_codes(FDDL, D[:3], X, Y),
    "coder must be a Coder.*got str": lambda: jd.encode("omp", D, X),
    r"D must be a non-empty matrix.*\(4,\)": lambda: jd.encode(OMP, D[0], X),
    r"X must have shape \(..., 4\).*\(4, 6\)": lambda: jd.encode(OMP, D, X.T),
    "X must be an array of numbers, got dtype": lambda: jd.encode(OMP, D, ["a"] * 4),
    "X must be an array of numbers: ": lambda: jd.encode(OMP, D, [[1, 2], [3]]),
    "X is a masked array": lambda: jd.encode(OMP, D, np.ma.masked_less(X, 0)),
    r"mask must have shape \(6, 4\).*\(6,\)": lambda: jd.encode(OMP, D, X, np.ones(6, bool)),
    "mask must hold only True": lambda: jd.encode(OMP, D, X, X / 2),
    "D must have the 4 atoms": lambda: jd.encode(OMP, D, X).decode(D[:3]),
    "update must be a UpdateRule.*the class KSVD": lambda: jd.Alternating(OMP, jd.KSVD),
    "max_cosine must be.*at most 1": lambda: jd.Upkeep(1.5),
    "D must be finite": lambda: LEARNER.init(D * np.nan),
    r"state must be.*learner.init": lambda: fit(state=D),
    "X must hold at least one signal": lambda: fit(X[:0]),
    "key must be one JAX random key": lambda: fit(key=0),
    "steps must be an integer": lambda: fit(steps=-1),
    "batch_size must be an integer": lambda: fit(batch_size=0),
    "labels were given": lambda: fit(labels=np.zeros(6)),
    "patience needs a validation set": lambda: fit(patience=2),
    "validation must have shape": lambda: fit(validation=X.T),
    "X must hold signals as rows": lambda: jd.sample_dictionary(KEY, X[0], 3),
    "n_atoms must be an integer": lambda: jd.dct_dictionary((4, 4), 0),
    "patch_shape .* must fit": lambda: jd.patches.extract(IMAGE, (17, 4)),
    "entry of stride must be": lambda: jd.patches.extract(IMAGE, (4, 4), 0),
    "reshape flattened patches": lambda: jd.patches.assemble(np.ones((169, 16)), (16, 16)),
    "has 169 patches, got 5": lambda: jd.patches.assemble(np.ones((5, 4, 4)), (16, 16)),
    "leaves entries uncovered": lambda: jd.denoise(IMAGE, 1, key=KEY, stride=5, patch_shape=(4, 4)),
    "noisy must be finite": lambda: jd.denoise(IMAGE * np.nan, 1, key=KEY),
    "noise_std must be finite": lambda: jd.denoise(IMAGE, -1, key=KEY),
    "noisy must have 1 to 3": lambda: jd.denoise(np.ones((8,) * 4), 1, key=KEY),
    "key must be.*got None": lambda: jd.denoise(IMAGE, 1),
    "dictionary must have 64 features": lambda: jd.denoise(IMAGE, 1, dictionary=np.eye(10)),
    "channel_axis must be": lambda: jd.denoise(IMAGE, 1, key=KEY, channel_axis=2),
    "pass channel_axis if one axis holds channels": lambda: jd.estimate_noise(np.ones((8,) * 4)),
    "noise_std must be a number, one for each": lambda: jd.denoise(IMAGE, np.ones(3), key=KEY),
    "noise_std was estimated for 1": lambda: jd.denoise(np.ones((9, 9, 3)), jd.estimate_noise(IMAGE), key=KEY),
    "damaged has more digits": lambda: jd.inpaint(1e8 + np.eye(16), IMAGE, key=KEY),
    "operator must be a function": lambda: reconstruct(IMAGE),
    "operator must be a JAX function": lambda: reconstruct(np.fft.fft2),
    r"operator cannot take a float32 array of shape \(16, 16\)": lambda: reconstruct(lambda x: x @ D),
    r"shape that operator gives.*which is \(8, 16\)": lambda: reconstruct(lambda x: x[::2]),
    "return one floating-point array": lambda: reconstruct(lambda x: (x, x)),
    "operator must be linear, but operator": lambda: reconstruct(lambda x: x.clip(0, 255)),
    "operator must be linear, but does not give 0": lambda: reconstruct(lambda x: x + 1),
    "operator must be linear and finite": lambda: reconstruct(jax.numpy.log),
    "it measures nothing": lambda: reconstruct(lambda x: 0 * x),
    "operator gives real values": lambda: reconstruct(abs, 1j * IMAGE),
    "measurements must be finite": lambda: reconstruct(lambda x: x, np.nan * IMAGE),
    "noise_std must be given": lambda: reconstruct(lambda x: x, noise_std=None),
    "noise_std must be a number, or broadcast": lambda: reconstruct(lambda x: x, noise_std=np.ones(3)),
    "dtype must be float or complex": lambda: reconstruct(lambda x: x, dtype=int),
    "reference and estimate must have one": lambda: jd.metrics.psnr(X, X[0], 1),
}


@pytest.mark.parametrize(("extra", "module"), [("plot", "matplotlib"), ("sklearn", "sklearn")])
def test_a_missing_extra_is_named(monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"jaxdict.{extra}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install .*\[{extra}\]"):
        importlib.import_module(f"jaxdict.{extra}")


def test_on_windows_no_compiler_is_advised(monkeypatch):
    monkeypatch.setattr(library.sys, "platform", "win32")
    reason = library._load.__wrapped__()
    assert "Windows" in reason and "compiler" not in reason


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_cause(message):
    with pytest.raises(ValueError, match=message):
        CASES[message]()
