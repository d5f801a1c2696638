"""Loads the compiled kernels and registers them with XLA, on first use."""

import ctypes
import functools
import importlib.util
import os
import re
import sys
from contextlib import AbstractContextManager

import jax
import jaxlib.version

KERNELS: tuple[str, ...] = ("omp", "lasso", "bayes", "support", "sweep", "ksvd", "matching", "combining")
KERNELS += ("conv_lasso", "conv_support", "conv_synthesis", "conv_statistics")

# Part of the key of JAX's caches, so a function compiled on one path is never reused on the other.
_switched_on = jax.make_user_context(default_value=os.environ.get("JAXDICT_NATIVE") != "0")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


@functools.cache
def _load() -> ctypes.CDLL | str:
    """The registered library, or the reason there is none."""
    if sys.platform == "win32":
        return "the kernels do not support Windows; they do run under WSL"
    spec = importlib.util.find_spec(f"{__package__}._kernels")
    if spec is None or spec.origin is None:
        return "the kernels were not built; install a C++17 compiler, then reinstall jaxdict"
    try:
        library = ctypes.CDLL(spec.origin)
        library.jaxdict_jaxlib_version.restype = library.jaxdict_instructions.restype = ctypes.c_char_p
        built_for = library.jaxdict_jaxlib_version().decode()
        running = jaxlib.version.__version__
        if _release(built_for) > _release(running):
            return f"the kernels were built for jaxlib {built_for}, but {running} is installed; reinstall jaxdict"
        # A refused kernel would break a back end that has yet to start; on a running one it only raises.
        jax.devices("cpu")
        for name in KERNELS:
            handler = jax.ffi.pycapsule(getattr(library, f"jaxdict_{name}"))
            jax.ffi.register_ffi_target(f"jaxdict_{name}", handler, platform="cpu")
    except (OSError, RuntimeError, AttributeError) as error:
        return f"the kernels did not load: {error}"
    return library


def available() -> bool:
    """Whether the kernels were built, and load with this JAX.

    Returns:
        True if so, even while they are switched off.

    Examples:
        >>> jd.native.available() or not jd.native.enabled()
        True
    """
    return not isinstance(_load(), str)


def enabled() -> bool:
    """Whether real-valued work on the CPU runs in the kernels now.

    Returns:
        True if they are available and switched on.

    Examples:
        >>> jd.native.enabled() == jd.native.describe().startswith("native")
        True
    """
    return _switched_on.value and available()


def disabled() -> AbstractContextManager[None]:
    """Switches the kernels off. `JAXDICT_NATIVE=0` does that for a whole process.

    Returns:
        A context in which everything runs in pure JAX.

    Examples:
        >>> with jd.native.disabled():
        ...     print(jd.native.enabled())
        False
    """
    return _switched_on(False)


def describe() -> str:
    """Says which path runs on the CPU, and why.

    Returns:
        `"native (<the instruction set>)"` or `"pure JAX (<the reason>)"`.

    Examples:
        >>> with jd.native.disabled():
        ...     print(jd.native.describe())
        pure JAX (the kernels are switched off)
    """
    library = _load() if _switched_on.value else "the kernels are switched off"
    if isinstance(library, str):
        return f"pure JAX ({library})"
    return f"native ({library.jaxdict_instructions().decode()})"
