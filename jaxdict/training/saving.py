"""Saves a state as named arrays in a NumPy `.npz` file."""

import contextlib
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from ..learners.experience import Experience

Tree = TypeVar("Tree")

FORMAT_VERSION = 2
_RESERVED = "jaxdict_"  # The prefix of entries that are not part of the state.
_FORMAT = "jaxdict_format"
_TYPES = "jaxdict_types"


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".") or "value"


def _named_leaves(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {_name(path): leaf for path, leaf in leaves}
    if len(named) < len(leaves) or any(name.startswith(_RESERVED) for name in named):
        raise ValueError(f"state must have distinct names that do not start with {_RESERVED}, got {list(named)}")
    return named


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_numpys_own(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"


def to_arrays(state: Any) -> dict[str, np.ndarray]:
    """The entries of a state's file. Nothing is rounded."""
    arrays = {}
    types = {}
    for name, leaf in _named_leaves(state).items():
        if hasattr(leaf, "get_params"):
            raise ValueError(
                f"save writes arrays, and {type(leaf).__name__} is an estimator; store it by pickle or joblib.dump, "
                'as the manual\'s page on classification shows under "Storing a model"'
            )
        if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            leaf = process_allgather(leaf, tiled=True)
        if np.ma.is_masked(leaf):
            raise ValueError(f"{name} is a masked array, and a file would lose its mask; save its data and its mask")
        if _is_key(leaf):
            types[name] = f"key<{jax.random.key_impl(leaf)}>"
            leaf = jax.random.key_data(leaf)
        array = np.asarray(leaf)
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool) or array.dtype.kind == "m":
            raise ValueError(
                f"state must hold only arrays of numbers, but {name} is {type(leaf).__name__} of {array.dtype}"
            )
        if not _is_numpys_own(array.dtype):  # Such as bfloat16. All of these are narrow.
            types[name] = array.dtype.name
            array = array.astype(np.float32)
        arrays[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
    return arrays | {_TYPES: np.array(json.dumps(types))}


@contextlib.contextmanager
def _draft_of(target: Path) -> Iterator[Path]:
    """A new hidden file beside `target`, which others can read no more than they can `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    draft.touch(0o600 if target.exists() else 0o666)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def require_writable(path: str | os.PathLike) -> None:
    with _draft_of(Path(path).resolve()):
        pass


def write_arrays(path: str | os.PathLike, arrays: dict[str, Any]) -> None:
    target = Path(path).resolve()
    with _draft_of(target) as draft:
        with draft.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in {_FORMAT: FORMAT_VERSION, **arrays}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array, allow_pickle=False)
            archive.close()
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def read_arrays(path: str | os.PathLike) -> dict[str, np.ndarray]:
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
                    for name in archive.namelist()
                }
        except Exception as error:  # Damage shows up as many kinds of error.
            raise ValueError(f"{path} is truncated, damaged or not a jaxdict file: {error}") from error
    if _FORMAT not in arrays:
        raise ValueError(f"{path} is not a jaxdict file: it has no format version")
    if (version := format_of(arrays)) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, newer than this jaxdict reads ({FORMAT_VERSION}); upgrade jaxdict"
        )
    return arrays


def format_of(arrays: dict[str, np.ndarray]) -> int:
    return int(arrays[_FORMAT])


def blank_experience(like: Any) -> dict[str, np.ndarray]:
    """The entries that format 1 lacks, as they are in a new state."""
    nodes = jax.tree.leaves_with_path(like, is_leaf=lambda node: isinstance(node, Experience))
    return {
        _name(path + inner): np.zeros(leaf.shape, leaf.dtype)
        for path, node in nodes
        if isinstance(node, Experience)
        for inner, leaf in jax.tree.leaves_with_path(node)
    }


def from_arrays(arrays: dict[str, np.ndarray], like: Tree, path: str | os.PathLike) -> Tree:
    expected = _named_leaves(like)
    arrays = blank_experience(like) | arrays
    found = {name for name in arrays if not name.startswith(_RESERVED)}
    if found != set(expected):
        lacking = sorted(set(expected) - found)
        extra = sorted(found - set(expected))
        raise ValueError(f"{path} does not match like=: the file lacks {lacking}, and also holds {extra}")
    types = json.loads(str(arrays[_TYPES])) if format_of(arrays) > 1 else _format_1_types(arrays, expected)

    def restore(name: str, template: Any) -> Any:
        array: Any = arrays[name]
        if type(template) in (float, complex) and array.shape == () and array.dtype == np.dtype(type(template)):
            return array.item()  # A Python number needs no 64-bit mode.
        if _is_key(template) != types.get(name, "").startswith("key<"):
            raise ValueError(f"{path} does not match like=: only one of them holds {name} as a random key")
        if _is_key(template):
            array = jax.random.wrap_key_data(array, impl=types[name].removeprefix("key<").removesuffix(">"))
        elif name in types:
            array = array.astype(jnp.dtype(types[name]))
        elif (kept := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype and (
            array.dtype.kind in "fc" or (array.astype(kept) != array).any()
        ):
            raise ValueError(f"{path} holds {name} as {array.dtype}; set jax_enable_x64 to load it without loss")
        elif array.dtype in (np.longdouble, np.clongdouble) and array.dtype not in (np.float64, np.complex128):
            raise ValueError(f"{path} holds {name} as {array.dtype}, which JAX lacks; read it with np.load")
        if array.shape != np.shape(template):
            raise ValueError(f"{path} does not match like=: {name} has shape {array.shape}, not {np.shape(template)}")
        return jnp.asarray(array)

    return jax.tree.unflatten(jax.tree.structure(like), [restore(*item) for item in expected.items()])


def _format_1_types(arrays: dict[str, np.ndarray], expected: dict[str, Any]) -> dict[str, str]:
    """Format 1 did not record the types that NumPy lacks, so they are those of `like`, where that loses nothing."""
    types = {}
    for name, template in expected.items():
        if _is_key(template):
            types[name] = f"key<{jax.random.key_impl(template)}>"
        elif not _is_numpys_own(dtype := getattr(template, "dtype", np.dtype(float))) and np.array_equal(
            arrays[name].astype(dtype).astype(arrays[name].dtype), arrays[name], equal_nan=True
        ):
            types[name] = dtype.name
    return types


def save(path: str | os.PathLike, state: Any) -> None:
    """Writes a state, or any pytree of arrays, to exactly `path`. Every value is kept exactly.

    The file is replaced in one step and keeps its permissions, so a crash leaves either the old one or
    the new one. It holds no pickles, and `np.load(path)["dictionary"]` reads it without jaxdict. If the
    state is sharded over processes, as FDDL's codes can be, all of them must make the call.

    Args:
        path: The file to write. No suffix is added.
        state: What to save.

    Examples:
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jd.save(f"{folder}/atoms.npz", {"dictionary": np.eye(2)})
        ...     print(np.load(f"{folder}/atoms.npz")["dictionary"].shape)
        (2, 2)
    """
    write_arrays(path, to_arrays(state))


def load(path: str | os.PathLike, like: Tree) -> Tree:
    """Reads what `save` wrote, in this release or an earlier one.

    Args:
        path: The file.
        like: Any state of the same structure and shapes, such as a new one.

    Returns:
        The saved state, with the dtypes that it was saved in.

    Raises:
        ValueError: The file is damaged, is of a newer format, does not match `like`, or holds values
            that need `jax_enable_x64`.

    Examples:
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jd.save(f"{folder}/state.npz", {"step": jnp.int32(7)})
        ...     print(jd.load(f"{folder}/state.npz", like={"step": 0})["step"])
        7
    """
    return from_arrays(read_arrays(path), like, path)
