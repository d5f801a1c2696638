"""From codes to signals. On a CPU a kernel does it, at a cost that follows the non-zeros."""

from jaxtyping import Array, Inexact

from .._runtime.dispatch import accelerated
from ..native import calls
from .fourier import Convolution


def synthesise(
    values: Inexact[Array, "n atoms *positions"], atoms: Inexact[Array, "atoms channels *support"]
) -> Inexact[Array, "n channels *size"]:
    return accelerated(_by_fft, calls.conv_synthesis if calls.handles(atoms) else None)(values, atoms)


def _by_fft(values: Array, atoms: Array, on_cpu: bool) -> Array:
    return Convolution.for_codes(atoms, values).synthesise(values)
