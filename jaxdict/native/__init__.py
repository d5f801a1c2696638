"""The CPU kernels: whether they run, and how to switch them off.

Without them, and on GPUs and TPUs, everything runs in pure JAX.
"""

from .library import available, describe, disabled, enabled

__all__ = ["available", "describe", "disabled", "enabled"]
