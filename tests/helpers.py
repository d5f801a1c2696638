"""Seeded data, made with NumPy so that it is the same under every JAX."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import scipy.signal

import jaxdict as jd

KEY = jax.random.key(0)
ROOT = Path(__file__).parent.parent
UPDATE_RULES = {
    "mod": jd.MOD(),
    "ksvd": jd.KSVD(),
    "ksvd-exact": jd.KSVD(exact=True),
    "block-descent": jd.BlockDescent(),
    "gradient": jd.Gradient(optax.sgd(1.8)),
}


def slow(*values):
    """A test's parameters, marked as slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def quick(names, *chosen):
    """`names` as parameters, all but the `chosen` marked as slow."""
    return [name if name in chosen else slow(name) for name in names]


def normal(seed, *shape, dtype=np.float32):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape)
    if np.issubdtype(dtype, np.complexfloating):
        values = values + 1j * rng.normal(size=shape)
    return values.astype(dtype)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def random_mask(seed, shape, observed=0.7):
    return np.random.default_rng(seed).random(shape) < observed


def planted(seed, n=40, atoms=24, features=16, sparsity=3, noise=0.05, dtype=np.float32):
    """A unit dictionary, sparse codes, and their noisy signals."""
    rng = np.random.default_rng(seed)
    D, Z = unit(normal(seed + 1000, atoms, features, dtype=dtype)), np.zeros((n, atoms), dtype)
    values = normal(seed + 2000, n, sparsity, dtype=dtype)
    np.put_along_axis(
        Z, rng.random((n, atoms)).argsort(1)[:, :sparsity], values + 0.5 * unit(values[..., None])[..., 0], 1
    )
    return D, Z, Z @ D + noise * normal(seed + 3000, n, features, dtype=dtype)


def close(actual, expected, tolerance=1e-4):
    """Each entry agrees, relative to itself and a tenth of the largest in its row. Nothing is NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    sizes = np.abs(np.atleast_1d(expected)).astype(float)
    excess = np.abs(actual - expected) / (0.9 * sizes + 0.1 * sizes.max(-1, keepdims=True) + 1e-300)
    assert excess.max() <= tolerance, f"{excess.max():.3g} at {np.unravel_index(excess.argmax(), excess.shape)}"


@contextlib.contextmanager
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    events = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def run_python(*arguments, cwd=None, seconds=300, **environment):
    """The output of a child process. It and its own children are killed if it overruns."""
    command, pipe = [sys.executable, *map(str, arguments)], subprocess.PIPE
    with subprocess.Popen(
        command, env=os.environ | environment, cwd=cwd, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0, output + errors
    return output


def labelled(seed, features=16, sizes=(30, 20, 10)):
    """Unit signals near one plane for each class, in mixed order. The planes depend on `features` alone."""
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    planes, weights = normal(features, len(sizes), 2, features), normal(seed + 1, len(labels), 2) + np.float32([2, 0])
    return unit(
        np.einsum("nk,nkf->nf", weights, planes[labels]) + 0.2 * normal(seed + 2, len(labels), features)
    ), labels


def convolved(D, Z):
    """In float64, for the dense convolutional code of one signal."""
    return sum(
        scipy.signal.fftconvolve(z, d) for z, d in zip(np.asarray(Z) + np.float64(0), D + np.float64(0), strict=True)
    )


def planted_events(seed, D, size, count, noise=0.02, signed=False):
    """A dense convolutional code with about `count` non-zeros for each atom, and its noisy signal."""
    rng = np.random.default_rng(seed)
    shape = len(D), *(np.subtract(size, D.shape[1:]) + 1)
    Z = (rng.random(shape) < count / np.prod(shape[1:])) * rng.uniform(1, 2, shape)
    Z *= rng.choice([-1, 1], shape) if signed else 1
    return Z, (convolved(D, Z) + noise * rng.normal(size=size)).astype(D.dtype)


def unit_filters(seed, *shape, dtype=np.float32):
    return unit(normal(seed, shape[0], np.prod(shape[1:]), dtype=dtype)).reshape(shape)


def shifted_cosines(truth, D):
    """For each true waveform, its highest cosine with any unit atom at any shift."""
    return np.array([max(np.abs(scipy.signal.correlate(atom, one)).max() for atom in np.asarray(D)) for one in truth])
