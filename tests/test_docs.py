"""The code in the docs, the docstrings and the examples runs."""

import doctest
import importlib
import pkgutil
import re

import imageio.v3 as iio
import jax
import numpy as np
import pytest
from helpers import ROOT, run_python
from skimage import data

import jaxdict as jd

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.stem != "common"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with jax.numpy_rank_promotion("allow"):
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(compile(block, page.name, "exec"), names)


def test_docstrings():
    names = [found.name for found in pkgutil.walk_packages(jd.__path__, "jaxdict.") if "._" not in found.name]
    results = [doctest.testmod(importlib.import_module(n), globs={"jd": jd, "np": np, "jax": jax}) for n in names]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, tmp_path):
    run_python(example, "--small", "--output", tmp_path)
    pictures = list(tmp_path.glob("*.png"))
    assert pictures and all(iio.imread(picture).std() > 0 for picture in pictures)


def test_denoise_example_takes_your_own_picture(tmp_path):
    iio.imwrite(tmp_path / "mine.png", np.dstack([data.astronaut()[:48, :40], np.full((48, 40), 255, np.uint8)]))
    output = run_python(ROOT / "examples/denoise.py", "mine.png", cwd=tmp_path)
    noisy, denoised = map(float, re.findall(r"([\d.]+) dB", output))
    assert denoised > noisy + 5 and iio.imread(tmp_path / "output/denoised.png").shape == (48, 40, 3)
