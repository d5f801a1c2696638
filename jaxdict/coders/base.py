"""The coder protocol."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Inexact

from .._core.checks import require_instance
from .._core.codes import Codes
from .._runtime.fields import reset_on_override
from .driver import Driver, Kernel, TangentRule
from .problem import Problem


class Coder(eqx.Module):
    """A way to find codes, with its settings. Pass one to `encode`, or to a learner.

    To write your own, override `solve`, which works in the caller's units, or `solve_problem`, which has scaling and
    masks done for it too. Everything else is optional. See [Extending](extending.md#a-coder).

    Examples:
        >>> class Projection(jd.Coder):
        ...     def solve(self, dictionary, signals, mask):
        ...         return jd.Codes(signals @ dictionary.T, None, jnp.zeros(len(signals), int), len(dictionary))
        >>> codes = jd.encode(Projection(), np.eye(2), [[1, 2], [np.nan, 4]])
        >>> codes.dense().tolist(), codes.status.tolist()
        ([[1.0, 2.0], [0.0, 0.0]], [0, 2])
    """

    joint: ClassVar[bool] = False
    """Whether the rows of a matrix of signals are coded together. If so, they are never cut into chunks or shards."""
    takes_padding: ClassVar[bool] = False
    """For a `joint` coder, whether rows of zeros leave the others' codes as they are. If so, sets are padded outside
    `jit`, so that few sizes compile. A class that overrides `solve` or `solve_problem` does not inherit this."""

    takes_start: ClassVar[bool] = False
    """Whether it can start from earlier codes. If not, `encode` refuses a `start`."""
    _takes_raw_signals: ClassVar[bool] = False  # Its `solve` passes NaN on to the default, which does no work for it.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reset_on_override(cls, Coder, ("solve_problem",), ("cpu_kernel", "tangent_rule"))
        reset_on_override(cls, Coder, ("solve", "solve_problem"), ("takes_padding",))
        reset_on_override(cls, Coder, ("solve",), ("_takes_raw_signals",))

    def __check_init__(self) -> None:
        if type(self).solve is Coder.solve and type(self).solve_problem is Coder.solve_problem:
            raise TypeError(f"{type(self).__name__} must override solve or solve_problem")

    def solve(
        self,
        dictionary: Inexact[Array, "atoms features"],
        signals: Inexact[Array, "n features"],
        mask: Bool[Array, "n features"] | None,
        start: Inexact[Array, "n atoms"] | None = None,
    ) -> Codes:
        """Codes a matrix of signals. `encode` and every learner come in here.

        An override is given a chunk of the signals on one device. The arrays are finite, have one dtype, and are in the
        caller's units. Afterwards, a signal that was not finite, or whose code is not, gets a zero code and the status
        `NON_FINITE`, and slots that repeat an atom are added up. Autodiff gives the derivatives.

        By default it scales the data and runs `solve_problem`, or `cpu_kernel`, under `tangent_rule`.

        Args:
            dictionary: Atoms of any norm.
            signals: At least one. They are 0 where missing, and may be all 0.
            mask: True where observed, or None. Fit only those entries.
            start: Dense codes to start from. It is passed only if there are some, so an override may leave it out.

        Returns:
            Codes with a row for each signal, and a status of `OK` or `NOT_CONVERGED`.
        """
        size = self.bytes_per_signal(dictionary)
        driver = Driver(_solve_problem, self.cpu_kernel(dictionary), self.tangent_rule(), size, self.joint)
        return driver.run(self, dictionary, signals, mask, start)

    def solve_problem(self, problem: Problem) -> Codes:
        """The algorithm in pure JAX, on a chunk of scaled signals over unit atoms.

        A class that overrides it inherits no `cpu_kernel` or `tangent_rule`, which were those of another algorithm.

        Args:
            problem: The signals, and the products with the atoms that an algorithm needs.

        Returns:
            The result of `problem.codes`.
        """
        raise NotImplementedError(f"{type(self).__name__} must override solve_problem to call Coder.solve")

    def cpu_kernel(self, dictionary: Inexact[Array, "atoms features"]) -> Kernel | None:
        """A faster stand-in for `solve_problem`, such as a `jax.ffi` call. Other platforms never run it.

        Args:
            dictionary: To decide by, from its shape and dtype.

        Returns:
            None, or `kernel(coder, dictionary, signals, mask, start)`, which returns `Codes`. To spare a copy, it is
                given all of a device's signals as they are. So it must pass over missing entries, and report
                `NON_FINITE` itself.
        """
        return None

    def tangent_rule(self) -> TangentRule | None:
        """The derivative of the solution, so that autodiff need not follow `solve_problem` or keep its steps.

        Returns:
            None, or `rule(codes, inputs, tangents)`, which returns the tangent of `codes.values` and is linear in
                `tangents`. Both of those have the fields `coder`, `dictionary`, `signals` and `mask`, for a chunk in
                the caller's units. `least_squares_tangent` is such a rule.
        """
        return None

    def bytes_per_signal(self, dictionary: Inexact[Array, "atoms features"]) -> int:
        """The working memory of `solve_problem`, which sets the size of a chunk.

        Args:
            dictionary: For its shape and dtype.

        Returns:
            A rough number of bytes. The default allows a few arrays over the atoms and the features.
        """
        return 8 * dictionary.dtype.itemsize * sum(dictionary.shape)

    def check_dictionary(self, dictionary: Inexact[Array, "atoms features"]) -> None:
        """Raises ValueError if the settings do not suit a dictionary.

        Args:
            dictionary: For its shape, and for its dtype, which is complex if the signals are.
        """

    def penalty(self, codes: Codes) -> Float[Array, " n"]:
        """What the coder's objective adds to `½|x − zD|²`. A learner's loss includes it.

        Args:
            codes: Those that it found.

        Returns:
            A number for each signal; 0 by default.
        """
        return jnp.zeros_like(codes.status, codes.values.real.dtype)

    def negligible_norm(self, codes: Codes, features: int) -> Float[Array, ""]:
        """The norm up to which the coder takes any signal for noise. Learning passes over such signals.

        Args:
            codes: Those of the batch.
            features: The length of a signal.

        Returns:
            A norm in the signals' units; 0 by default.
        """
        return jnp.zeros((), codes.values.real.dtype)

    def shrinks_codes(self) -> bool:
        """Whether a penalty, a prior or a constraint holds the coefficients back from the best fit.

        Returns:
            False by default. If True, `KSVD` does not refit the coefficients unless it is told to, and `Upkeep` splits
                no atom.
        """
        return False

    def support_limit(self) -> int | None:
        """The most atoms that a code may use. `Upkeep` judges by it whether a signal could take one more.

        Returns:
            That number, or by default None for no limit.
        """
        return None


def _solve_problem(coder: Coder, problem: Problem) -> Codes:
    codes = coder.solve_problem(problem)
    require_instance(f"the result of {type(coder).__name__}.solve_problem", codes, Codes, "problem.codes(values)")
    return codes


def require_real_if_positive(positive: bool, dictionary: Any) -> None:
    if positive and jnp.iscomplexobj(dictionary):
        raise ValueError(f"positive=True needs real D and X, got {dictionary.dtype}")
