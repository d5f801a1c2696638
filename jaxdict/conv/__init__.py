"""Convolutional dictionaries: a few waveforms, each of which may occur anywhere in a signal."""

from .alternating import Alternating, AlternatingState
from .baseline import baseline
from .codes import Codes
from .dictionaries import sample_dictionary
from .distinct import distinct_atoms
from .encode import encode, max_l1
from .rank_one import RankOne

__all__ = [
    "Alternating",
    "AlternatingState",
    "Codes",
    "RankOne",
    "baseline",
    "distinct_atoms",
    "encode",
    "max_l1",
    "sample_dictionary",
]
