"""Sparse Bayesian coding."""

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ..._core.checks import Data, as_count, as_setting, as_weights, require_instance
from ..._core.codes import Codes, at_slots, padded_indices
from ..._core.linalg import widen
from ..._runtime.fields import field
from ..._runtime.sharding import vary_like
from ...native import calls
from ..base import Coder
from ..driver import Driver
from ..omp.coder import RestrictedOMP
from ..problem import Problem
from .evidence import Posterior, Settings, maximise_evidence
from .rules import BayesRule, FixedPoint


class SparseBayes(Coder):
    """Sparse Bayesian learning (SBL). The code is the posterior mean.

    Each coefficient has the prior `N(0, γ)`. Each signal's `γ` maximise its evidence, `N(x; 0, σ² I + Dᴴ diag(γ) D)`,
    which drives most of them to 0. It is much slower than OMP, and much better when atoms are similar or few entries
    are observed.

    Args:
        noise_std: The noise on each entry. None learns it for each signal; 0 is the noiseless limit.
        sparsity: Codes with more non-zeros are cut to this many, by OMP over their surviving atoms.
        steps: The most updates of `γ`.
        rule: `FixedPoint()`, the default, or `EM()`.
        prior_variances: The `γ` to start from, one for each atom, such as its mean squared
            coefficient. By default the signal's energy is shared evenly.
        tolerance: The status is `OK` once no change to one `γ`, or to a learned noise, could raise
            the log evidence by more than this for each observed entry. That goes for pruned atoms too.
        prune: An atom is dropped when its `γ` is under this share of the largest, the signal says
            little about its coefficient, and the evidence is highest without it. It comes back if it is missed.
        min_noise: Enough atoms can explain any noise. So while a code uses over a third of the signal's
            degrees of freedom, a learned noise stops falling at this share of the signal's root mean square.

    Examples:
        >>> codes = jd.encode(jd.SparseBayes(noise_std=0.0), [[1, 0], [0, 1], [0.6, 0.8]], [3.0, 4.0])
        >>> np.allclose(codes.dense(), [0, 0, 5], atol=1e-2)
        True

    References:
        [Tipping 2001; Wipf and Rao 2004](references.md#coders).
    """

    noise_std: Float[Array, ""] | None = field(non_negative=True)
    sparsity: int | None = field(static=True)
    steps: int = field(static=True)
    rule: BayesRule = field()
    prior_variances: Float[Array, " atoms"] | None = field(non_negative=True)
    tolerance: Float[Array, ""] = field(non_negative=True)
    prune: Float[Array, ""] = field(non_negative=True)
    min_noise: Float[Array, ""] = field(non_negative=True)

    def __init__(
        self,
        noise_std: ArrayLike | None = None,
        sparsity: int | None = None,
        steps: int = 100,
        rule: BayesRule | None = None,
        *,
        prior_variances: Data | None = None,
        tolerance: ArrayLike = 1e-3,
        prune: ArrayLike = 1e-4,
        min_noise: ArrayLike = 0.02,
    ) -> None:
        self.noise_std = None if noise_std is None else as_setting("noise_std", noise_std)
        self.sparsity = None if sparsity is None else as_count("sparsity", sparsity)
        self.steps = as_count("steps", steps, 0)
        self.rule = FixedPoint() if rule is None else rule
        require_instance("rule", self.rule, BayesRule, "jd.EM() or jd.FixedPoint()")
        self.prior_variances = None if prior_variances is None else as_weights("prior_variances", prior_variances)
        self.tolerance = as_setting("tolerance", tolerance)
        self.prune = as_setting("prune", prune, at_most=1.0)
        self.min_noise = as_setting("min_noise", min_noise, at_most=1.0)

    def solve(self, dictionary: Array, signals: Array, mask: Array | None, start: Array | None = None) -> Codes:
        found = self._infer(dictionary, signals, mask, start)
        codes = Codes(found.mean, None, found.status, len(dictionary))
        if self.sparsity is None:
            return codes
        return _cut(codes, min(self.sparsity, len(dictionary)), dictionary, signals, mask)

    def _infer(self, dictionary: Array, signals: Array, mask: Array | None, start: Array | None) -> Posterior:
        """The posterior, in which a variance under a thousandth of its prior's may be mostly rounding."""
        has_kernel = calls.handles(dictionary) and self.rule.kernel_number is not None
        kernel = SparseBayes._infer_in_kernel if has_kernel else None
        driver = Driver(SparseBayes._infer_in_jax, kernel, None, self.bytes_per_signal(dictionary), joint=False)
        return driver.run(self, dictionary, signals, mask, start)

    def _infer_in_jax(self, problem: Problem) -> Posterior:
        return maximise_evidence(problem, self._settings(problem.signals), self.rule, self.steps)

    def _infer_in_kernel(self, dictionary: Array, signals: Array, mask: Array | None, start: Array | None) -> Posterior:
        options = {"steps": self.steps, "rule": self.rule.kernel_number}
        return Posterior(*calls.bayes(dictionary, signals, mask, *self._settings(signals), **options))

    def _settings(self, like: Array) -> Settings:
        settings = self.noise_std, self.min_noise, self.tolerance, self.prune, self.prior_variances
        return Settings(*(None if setting is None else setting.astype(like.real.dtype) for setting in settings))  # type: ignore[arg-type]

    def bytes_per_signal(self, dictionary: Array) -> int:
        n_atoms, features = dictionary.shape
        return dictionary.dtype.itemsize * features * (n_atoms + 4 * features)

    def check_dictionary(self, dictionary: Array) -> None:
        if self.prior_variances is not None and self.prior_variances.shape != (len(dictionary),):
            raise ValueError(
                f"prior_variances must hold one for each of {len(dictionary)} atoms, got {self.prior_variances.shape}"
            )

    def negligible_norm(self, codes: Codes, features: int) -> Float[Array, ""]:
        return jnp.asarray(0 if self.noise_std is None else self.noise_std * features**0.5, codes.values.real.dtype)

    def shrinks_codes(self) -> bool:
        return self.sparsity is None

    def support_limit(self) -> int | None:
        return self.sparsity


def _cut(codes: Codes, slots: int, dictionary: Array, signals: Array, mask: Array | None) -> Codes:
    """Dense codes in so many slots. Those that do not fit are found again by OMP, over their own non-zeros."""
    survivors = codes.values != 0
    too_many = (survivors.sum(1) > slots)[:, None]
    mask = jnp.ones_like(signals, bool) if mask is None else mask
    omp = vary_like(RestrictedOMP(slots, survivors), signals)
    refitted = omp.solve(dictionary, jnp.where(too_many, signals, 0), mask)
    assert refitted.indices is not None
    largest = lax.top_k(jnp.abs(lax.stop_gradient(codes.values)), slots)[1]
    values = jnp.where(too_many, widen(refitted.values, slots, 1), at_slots(codes.values, largest))
    indices = jnp.where(too_many, widen(refitted.indices, slots, 1), largest)
    status = jnp.maximum(codes.status, jnp.where(too_many[:, 0], refitted.status, 0))
    return Codes(values, padded_indices(values, indices), status, len(dictionary))
