"""Digests of a run's settings and data, by which a checkpoint knows its own run."""

import contextlib
import dataclasses
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from .._runtime.keys import mix_bits
from ..learners.batch import Batch
from .saving import to_arrays

_LIBRARIES = ("jax", "numpy")  # What these hold is no setting.


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()


def digest_arrays(tree: Any, without: Any = ()) -> str:
    """Of the names and values that `save` would write, but for the names in `without`."""
    entries = {name: array for name, array in to_arrays(tree).items() if not name.startswith("jaxdict_")}
    return digest(*(name.encode() + array.tobytes() for name, array in entries.items() if name not in without))


def digest_settings(name: str, value: Any) -> dict[str, str]:
    """A digest of each setting by its dotted name, the static ones and the classes included."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        digests = {name: digest(type(value).__qualname__.encode())}
        for field in dataclasses.fields(value):
            digests |= digest_settings(f"{name}.{field.name}", getattr(value, field.name))
        return digests
    return {name: digest(*_contents(value, set()))}


def _contents(value: Any, seen: set[int]) -> Iterator[bytes]:
    """What determines a value, and nothing that differs between processes, such as an address.

    An optimiser or a schedule is a function, and keeps its rates in its closure.
    """
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        yield f"{value.shape}{digest_arrays(value)}".encode()
    elif value is None or isinstance(value, bool | int | float | complex | str | bytes | np.dtype):
        yield repr(value).encode()
    elif isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        yield value.__name__.encode()
    elif id(value) not in seen:
        for part in _parts(value):
            yield from _contents(part, seen | {id(value)})
            yield b","


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if not isinstance(value, types.FunctionType):
        wrapped = getattr(value, "__wrapped__", None)
        return [wrapped] if wrapped else [type(value), getattr(value, "__dict__", None)]

    package = (value.__module__ or "").partition(".")[0]
    if package in _LIBRARIES:
        return [value.__qualname__]
    parts = [value.__qualname__, value.__defaults__, value.__kwdefaults__]
    if package == "optax":  # A name is enough to tell its functions apart, and holds from one Python to the next.
        return [*parts, _closure(value)]
    words = set(_words(value.__code__))
    outside = {name: value.__globals__[name] for name in words & set(value.__globals__)} | _closure(value)
    return [*parts, value.__code__, [(name, _read_by(words, outside[name])) for name in sorted(outside)]]


def _closure(function: types.FunctionType) -> dict[str, Any]:
    """Whole numbers are read as floats, since some of optax's schedules convert theirs when first called."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A variable that was never set.
            value = cell.cell_contents
            variables[name] = float(value) if type(value) is int and abs(value) <= 2**53 else value
    return variables


def _words(code: types.CodeType) -> Iterator[str]:
    """The names and strings in some code, and in the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant


def _read_by(words: set[str], value: Any) -> Any:
    """Of a program's configuration, only the entries that a function names. The others may change."""
    if isinstance(value, dict):
        return {word: value[word] for word in sorted(words) if word in value} or value
    is_library = isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in _LIBRARIES
    is_namespace = isinstance(value, type) or (hasattr(value, "__dict__") and not callable(value))
    if is_library or not is_namespace or isinstance(value, jax.Array):
        return value
    return {word: getattr(value, word) for word in sorted(words) if hasattr(value, word)} or value


def digest_batch(before: str, batch: Batch) -> str:
    """Chains a batch to the digest of those `before` it. How it is sharded makes no difference."""
    parts = [batch]
    if batch.labels is not None:
        parts.append(Batch(batch.labels.reshape(len(batch.labels), -1), present=batch.present))
    checksums = (
        np.asarray(_checksums(part.signals.shape[1], _in_words(part.signals), part.mask, part.present)).tobytes()
        for part in parts
    )
    return digest(before.encode(), str(batch.signals.shape[1:]).encode(), *checksums)


def _in_words(signals: Any) -> Array:
    """Each 64-bit number as two 32-bit words. The host splits them, since a TPU cannot."""
    dtype = jax.dtypes.canonicalize_dtype(signals.dtype)
    if dtype not in (np.float64, np.complex128):
        return signals
    if not isinstance(signals, jax.Array):
        return np.ascontiguousarray(signals).view(np.uint32)  # type: ignore[return-value]
    shards = [jax.device_put(_in_words(np.asarray(shard.data)), shard.device) for shard in signals.addressable_shards]
    shape = len(signals), signals.shape[1] * dtype.itemsize // 4
    return jax.make_array_from_single_device_arrays(shape, signals.sharding, shards)


@functools.partial(jax.jit, static_argnums=0)
def _checksums(features: int, signals: Array, mask: Array | None, present: Array | None) -> UInt32[Array, " 2"]:
    """Sums of hashes of the observed entries and their places. Only the sums leave the devices."""
    observed = jnp.ones_like(signals[:, :1], bool) if mask is None else mask
    observed &= True if present is None else present[:, None]
    signals = signals.astype(jnp.float32) if signals.dtype.itemsize < 4 else signals
    parts = jnp.stack([signals.real, signals.imag] if jnp.iscomplexobj(signals) else [signals], 2)
    words = lax.bitcast_convert_type(parts, jnp.uint32).reshape(len(signals), features, -1)
    rows, columns, depths = (lax.broadcasted_iota(jnp.uint32, words.shape, axis) for axis in range(3))

    def checksum(seed: int) -> Array:
        places = mix_bits(mix_bits(rows + seed) + 4 * columns + depths)
        return jnp.where(observed[:, :, None], mix_bits(words ^ places), 0).sum(dtype=jnp.uint32)

    return jnp.stack([checksum(1), checksum(0x5BD1E995)])
