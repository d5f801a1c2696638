"""The two ways to re-estimate the prior variances and the noise. native/src/bayes.cc has both too."""

import abc
from typing import ClassVar

import equinox as eqx
from jaxtyping import Array

from ..._core.linalg import divide_or_zero


class BayesRule(eqx.Module):
    """How `SparseBayes` updates each prior variance `γ` and the noise variance `σ²`.

    With `C` the covariance of the signal, each atom has `q = d C⁻¹ xᴴ` and `s = d C⁻¹ dᴴ`.
    """

    kernel_number: ClassVar[int | None] = None
    """Which of the kernel's rules this is, if it has it."""

    @abc.abstractmethod
    def prior_factors(self, ratios: Array, determination: Array) -> Array:
        """What to multiply each `γ` by, given `|q|² / s` and `γ s`."""

    @abc.abstractmethod
    def noise_variance(self, squared_residual: Array, noise: Array, determined: Array, freedom: Array) -> Array:
        """The new `σ²`, given the old one, the sum of `γ s`, and the observed entries less that sum."""


class EM(BayesRule):
    """Expectation maximisation: `γ ← |μ|² + Σ`, from the posterior mean `μ` and variance `Σ`.

    The evidence never falls, but unneeded atoms fade slowly.

    Examples:
        >>> codes = jd.encode(jd.SparseBayes(0.01, rule=jd.EM()), np.eye(2), [3.0, 0.0])
        >>> np.allclose(codes.dense(), [3, 0], atol=1e-3)
        True

    References:
        [Wipf and Rao 2004](references.md#coders).
    """

    kernel_number: ClassVar[int | None] = 0

    def prior_factors(self, ratios: Array, determination: Array) -> Array:
        return 1 + determination * (ratios - 1)

    def noise_variance(self, squared_residual: Array, noise: Array, determined: Array, freedom: Array) -> Array:
        return divide_or_zero(squared_residual + noise * determined, determined + freedom)


class FixedPoint(BayesRule):
    """MacKay's rule: `γ ← |μ|² / (1 − Σ/γ)`, from the posterior mean `μ` and variance `Σ`.

    It converges in far fewer steps than `EM`.

    Examples:
        >>> codes = jd.encode(jd.SparseBayes(0.01, rule=jd.FixedPoint()), np.eye(2), [3.0, 0.0])
        >>> np.allclose(codes.dense(), [3, 0], atol=1e-3)
        True

    References:
        [MacKay 1992; Tipping 2001](references.md#coders).
    """

    kernel_number: ClassVar[int | None] = 1

    def prior_factors(self, ratios: Array, determination: Array) -> Array:
        return ratios

    def noise_variance(self, squared_residual: Array, noise: Array, determined: Array, freedom: Array) -> Array:
        return squared_residual / freedom
