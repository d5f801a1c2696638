"""Saves a state as named arrays in a NumPy `.npz` file."""

import os
import uuid
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

Tree = TypeVar("Tree")

FORMAT_VERSION = 1
_RESERVED = "jaxdict_"  # The prefix of entries that are not part of the state.


def _named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path, simple=True, separator=".") or "value": leaf for path, leaf in leaves}
    if len(named) < len(leaves) or any(name.startswith(_RESERVED) for name in named):
        raise ValueError(f"state must have distinct names that do not start with {_RESERVED}, got {list(named)}")
    return named


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_arrays(state: Any) -> dict[str, np.ndarray]:
    arrays = {}
    for name, leaf in _named_leaves(state).items():
        if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            leaf = process_allgather(leaf, tiled=True)
        array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            raise ValueError(f"state must hold only arrays of numbers, but {name} is {type(leaf).__name__}")
        arrays[name] = array if array.dtype.isbuiltin == 1 else array.astype(np.float32)  # NumPy has no bfloat16.
    return arrays


def write_arrays(path: str | os.PathLike, arrays: dict[str, Any]) -> None:
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in {f"{_RESERVED}format": FORMAT_VERSION, **arrays}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array, allow_pickle=False)
            archive.close()
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read_arrays(path: str | os.PathLike) -> dict[str, np.ndarray]:
    with Path(path).open("rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        except Exception as error:  # Damage shows up as many kinds of error.
            raise ValueError(f"{path} is truncated, damaged or not a jaxdict file: {error}") from error
    if f"{_RESERVED}format" not in arrays:
        raise ValueError(f"{path} is not a jaxdict file: it has no format version")
    if (version := int(arrays[f"{_RESERVED}format"])) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, newer than this jaxdict reads ({FORMAT_VERSION}); upgrade jaxdict"
        )
    return arrays


def from_arrays(arrays: dict[str, np.ndarray], like: Tree, path: str | os.PathLike) -> Tree:
    expected = _named_leaves(like)
    found = {name for name in arrays if not name.startswith(_RESERVED)}
    if found != set(expected):
        lacking, extra = sorted(set(expected) - found), sorted(found - set(expected))
        raise ValueError(f"{path} does not match like=: the file lacks {lacking}, and also holds {extra}")

    def restore(name: str, template: Any) -> jax.Array:
        array: Any = arrays[name]
        if _is_key(template):
            array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(template))
        elif isinstance(template, jax.Array) and template.dtype == jnp.bfloat16:
            array = array.astype(template.dtype)
        elif array.dtype.kind in "fc" and array.dtype != jax.dtypes.canonicalize_dtype(array.dtype):
            raise ValueError(f"{path} holds {name} as {array.dtype}; set jax_enable_x64 to load it without loss")
        if array.shape != np.shape(template):
            raise ValueError(f"{path} does not match like=: {name} has shape {array.shape}, not {np.shape(template)}")
        return jnp.asarray(array)

    return jax.tree.unflatten(jax.tree.structure(like), [restore(*item) for item in expected.items()])


def save(path: str | os.PathLike, state: Any) -> None:
    """Writes a state, or any pytree of arrays, to exactly `path`.

    The file is replaced in one step, so a crash leaves either the old one or the new one. It holds
    no pickles, and `np.load(path)["dictionary"]` reads it without jaxdict. If the state is
    sharded over processes, as FDDL's codes can be, all of them must make the call.
    """
    write_arrays(path, to_arrays(state))


def load(path: str | os.PathLike, like: Tree) -> Tree:
    """Reads what `save` wrote. `like` is any state of the same structure and shapes, such as a new one.

    Raises:
        ValueError: The file is damaged, is of a newer format, or does not match `like`.
    """
    return from_arrays(read_arrays(path), like, path)
