"""Dictionary learning and sparse coding for JAX. Rows are signals and rows are atoms: `X ≈ Z @ D`."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import metrics, native, patches
from .coders.base import Coder, encode
from .coders.omp import OMP
from .codes import Codes, Status
from .dictionaries import dct_dictionary, sample_dictionary
from .learners.alternating import Alternating, AlternatingInfo, AlternatingState
from .learners.base import Info, Learner, LearnerState
from .learners.fit import fit
from .learners.upkeep import Upkeep
from .restore.denoising import denoise, denoising_dictionary
from .updates.base import CodedBatch, UpdateRule
from .updates.ksvd import KSVD
from .updates.mod import MOD

if TYPE_CHECKING:
    from . import plot as plot

__version__ = "0.1.0"

__all__ = [
    "KSVD",
    "MOD",
    "OMP",
    "Alternating",
    "AlternatingInfo",
    "AlternatingState",
    "CodedBatch",
    "Coder",
    "Codes",
    "Info",
    "Learner",
    "LearnerState",
    "Status",
    "UpdateRule",
    "Upkeep",
    "dct_dictionary",
    "denoise",
    "denoising_dictionary",
    "encode",
    "fit",
    "metrics",
    "native",
    "patches",
    "sample_dictionary",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("plot",):  # These need optional dependencies, so they load on first use.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
