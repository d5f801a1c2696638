"""Equinox layers. Every array in them is a parameter, to train with optax."""

from .denoiser import PatchDenoiser
from .layers import LISTA, SparseCoding

__all__ = ["LISTA", "PatchDenoiser", "SparseCoding"]
