"""Passes over groups of similar patches, against the formulas in float64."""

import jax
import numpy as np
import pytest
import references
from helpers import close, normal, quick

from jaxdict.restore.groups import filter_groups
from jaxdict.restore.search import Search

CASES = {  # The shape, and the search's patch, stride, radius and group.
    "picture": ((23, 30, 2), (4, 3), 3, 5, 19),
    "whole vectors": ((20, 21, 1), (5, 5), 4, 7, 48),
    "sound": ((150, 1), (12,), 7, 40, 9),
    "volume": ((7, 9, 8, 3), (2, 3, 2), 2, 2, 16),
    "many tiles": ((150, 140, 1), (3, 3), 3, 2, 5),
}


def problem(shape, patch, stride, radius, group):
    guide = normal(0, *shape) + 3
    search = Search(patch, (stride,) * len(patch), (radius,) * len(patch), group)
    return search, guide + normal(1, *shape), 0.2 + normal(2, *shape) ** 2, guide


@pytest.mark.parametrize("name", quick(CASES, "picture"))
def test_matches_the_reference(name, path):
    shape, patch, stride, radius, group = CASES[name]
    search, *signals = problem(*CASES[name])
    starts = [sorted({*range(0, size - side, stride), size - side}) for size, side in zip(shape, patch, strict=False)]
    close(filter_groups(search, *signals), references.group_pass(*signals, patch, starts, radius, group), 1e-3)


@pytest.mark.slow
def test_jit_gives_the_same_over_many_tiles():
    search, *signals = problem(*CASES["many tiles"])
    close(jax.jit(lambda *given: filter_groups(search, *given, 1))(*signals), filter_groups(search, *signals, 1))


def test_only_wanted_places_get_groups():
    search, noisy, variance, guide = problem(*CASES["picture"])
    wanted = np.zeros(noisy.shape[:2], bool)
    wanted[2, 3] = True
    changed = (filter_groups(search, noisy, variance, guide, wanted=wanted) != guide).any(2)
    assert changed[2, 3] and not changed[12:].any() and not changed[:, 12:].any()


def test_ties_and_no_noise_change_nothing(path):
    search, noisy, _, _ = problem(*CASES["picture"])
    close(filter_groups(search, noisy, 0 * noisy, np.ones_like(noisy)), noisy)


def test_hostile_values_stay_where_a_search_reaches(kernels):
    search, noisy, variance, guide = problem(*CASES["picture"])
    expected = filter_groups(search, noisy, variance, guide)
    for value in (np.nan, np.inf, 3e38):
        guide[0, 0] = value
        with np.errstate(all="ignore"):
            close(filter_groups(search, noisy, variance, guide)[17:], expected[17:])
