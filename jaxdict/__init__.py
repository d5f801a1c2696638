"""Dictionary learning and sparse coding for JAX. Rows are signals and rows are atoms: `X ≈ Z @ D`."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import conv, metrics, native, patches
from ._core.codes import Codes, Status
from ._pickles import register_former_modules
from ._runtime.fields import field
from ._runtime.memory import TooLargeError
from .classify.classifier import SRC, ClassifierState
from .classify.fddl import FDDL, FDDLInfo, FDDLState
from .classify.fisher_coding import fisher_codes
from .classify.multiview import MultiView, MultiViewInfo, MultiViewState
from .coders.base import Coder
from .coders.basis_pursuit import BasisPursuit
from .coders.bayes import EM, FixedPoint, Posterior, SparseBayes, posterior
from .coders.encode import encode
from .coders.lasso import GroupLasso, JointLasso, Lasso
from .coders.least_squares.tangent import least_squares_tangent
from .coders.matching_pursuit import MatchingPursuit
from .coders.omp import OMP
from .coders.problem import Problem
from .coders.simplex import Simplex
from .learners.alternating import Alternating, AlternatingInfo, AlternatingState
from .learners.base import Info, Learner, LearnerState
from .learners.batch import Batch
from .learners.dictionaries import dct_dictionary, sample_dictionary
from .learners.upkeep import Upkeep
from .restore.denoising import denoise, denoising_dictionary, estimate_noise
from .restore.inpainting import inpaint
from .restore.noise import Noise
from .restore.reconstruction import reconstruct
from .restore.sensing import recover, recover_blocks, sense_blocks
from .training.fit import fit
from .training.saving import load, save
from .training.streaming import fit_stream
from .updates.base import CodedBatch, UpdateRule
from .updates.block_descent import BlockDescent
from .updates.constraints import Constraint, Frozen, NonNegative, SparseAtoms
from .updates.gradient import Gradient
from .updates.ksvd import KSVD
from .updates.mod import MOD

if TYPE_CHECKING:
    from . import nn as nn
    from . import plot as plot
    from . import sklearn as sklearn

__version__ = "0.1.0"

register_former_modules()

__all__ = [
    "EM",
    "FDDL",
    "KSVD",
    "MOD",
    "OMP",
    "SRC",
    "Alternating",
    "AlternatingInfo",
    "AlternatingState",
    "BasisPursuit",
    "Batch",
    "BlockDescent",
    "ClassifierState",
    "CodedBatch",
    "Coder",
    "Codes",
    "Constraint",
    "FDDLInfo",
    "FDDLState",
    "FixedPoint",
    "Frozen",
    "Gradient",
    "GroupLasso",
    "Info",
    "JointLasso",
    "Lasso",
    "Learner",
    "LearnerState",
    "MatchingPursuit",
    "MultiView",
    "MultiViewInfo",
    "MultiViewState",
    "Noise",
    "NonNegative",
    "Posterior",
    "Problem",
    "Simplex",
    "SparseAtoms",
    "SparseBayes",
    "Status",
    "TooLargeError",
    "UpdateRule",
    "Upkeep",
    "conv",
    "dct_dictionary",
    "denoise",
    "denoising_dictionary",
    "encode",
    "estimate_noise",
    "field",
    "fisher_codes",
    "fit",
    "fit_stream",
    "inpaint",
    "least_squares_tangent",
    "load",
    "metrics",
    "native",
    "patches",
    "posterior",
    "reconstruct",
    "recover",
    "recover_blocks",
    "sample_dictionary",
    "save",
    "sense_blocks",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("nn", "plot", "sklearn"):  # Some need optional dependencies, so these load on first use.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
