"""The whole posterior of sparse Bayesian coding."""

import dataclasses

import equinox as eqx
from jaxtyping import Array

from ..._core.checks import Data, require_instance
from ..._runtime.fields import field
from ..driver import Driver
from ..encode import checked_arrays, run_solver
from ..problem import Problem
from .coder import SparseBayes
from .evidence import Posterior
from .variances import accurate_variances


def posterior(bayes: SparseBayes, D: Data, X: Data, mask: Data | None = None) -> Posterior:
    """The Gaussian posterior of each signal's code, `N(μ, Σ)`, under the prior variances `γ` that were fitted to it.

    With `C = σ² I + Dᴴ diag(γ) D`, each coefficient has `μ = γ d C⁻¹ xᴴ` and `Σ = γ − γ² d C⁻¹ dᴴ`.

    Args:
        bayes: The settings.
        D: As for `encode`.
        X: Likewise.
        mask: Likewise.

    Returns:
        The posteriors. A signal whose status is `NON_FINITE` or `INVALID_SETTING` has zeros throughout.

    Examples:
        >>> found = jd.posterior(jd.SparseBayes(0.1), np.eye(2), [3.0, 0.0])
        >>> np.allclose(found.variance, [0.01, 0], atol=1e-4)
        True

    References:
        [Tipping 2001; Wipf and Rao 2004](references.md#coders).
    """
    require_instance("bayes", bayes, SparseBayes, "jd.SparseBayes()")
    return run_solver(_infer_with_error_bars, bayes, *checked_arrays(D, X, mask))


def _infer_with_error_bars(
    bayes: SparseBayes, dictionary: Array, signals: Array, mask: Array | None, start: Array | None
) -> Posterior:
    found = bayes._infer(dictionary, signals, mask, start)
    rough = _RoughVariances(found.prior_variances, found.variance, found.noise_std[:, None])
    driver = Driver(_RoughVariances.refine, None, None, bayes.bytes_per_signal(dictionary), joint=False)
    return dataclasses.replace(found, variance=driver.run(rough, dictionary, signals, mask, None))


class _RoughVariances(eqx.Module):
    priors: Array = field(per_signal=True)
    variances: Array = field(per_signal=True)
    noise_std: Array = field(per_signal=True)

    def refine(self, problem: Problem) -> Array:
        return accurate_variances(problem, self.priors, self.variances, self.noise_std[:, 0])
