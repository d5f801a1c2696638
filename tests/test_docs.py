"""The code in the docs, the docstrings and the examples runs."""

import doctest
import importlib
import inspect
import pkgutil
import re
import tempfile

import imageio.v3 as iio
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ROOT, quick, run_python

import jaxdict as jd

PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.stem != "common"]
GLOBALS = {"jax": jax, "jd": jd, "jnp": jnp, "np": np, "optax": optax, "tempfile": tempfile}
# The figures that each example prints, and what it sets out to show by them.
CLAIMS = {
    "audio_atoms": (r"relative error ([\d.]+)", lambda cosines, learned: learned < 0.8 * cosines),
    "compressed_sensing": (r"([\d.]+) dB", lambda cosines, learned: learned > cosines + 2),
    "deblur": (r"([\d.]+) dB", lambda blurred, deblurred: deblurred > blurred + 4),
    "denoise": (r"([\d.]+) dB", lambda noisy, denoised: denoised > noisy + 6),
    "filters": (r"([\d.]+) dB", lambda damaged, means, filters: filters > means + 3 > damaged + 10),
    "heartbeats": (r"(?:recall|precision) ([\d.]+)", lambda *scores: len(scores) == 4 and min(scores) > 0.95),
    "inpaint": (r"([\d.]+) dB", lambda damaged, filled: filled > 24 > damaged + 10),
    "mixed_rates": (r": +([01]\.\d+)", lambda *accuracies: len(accuracies) == 3 and min(accuracies) > 0.65),
    "mri": (r"([\d.]+) dB", lambda zero_filled, reconstructed: reconstructed > zero_filled + 6),
    "stain_separation": (
        r"(?:error|red|blue) ([\d.]+)",
        lambda error, r1, b1, r2, b2: error < 0.1 and r1 > b1 and b2 > r2,
    ),
    "stream_patches": (r"(?:validation set|unused atoms) +([\d.]+)", lambda error, unused: error < 0.6 and unused < 10),
    "sweep_penalties": (r"(?:validation error|found) ([\d.]+)", lambda error, found: error < 0.85 and found > 0),
    "task_driven": (r"accuracy ([\d.]+)", lambda unsupervised, driven: min(unsupervised, driven) > 0.85),
    "tune_l1": (r"squared error ([\d.]+)", lambda by_gradient, by_grid: by_gradient < 1.02 * by_grid),
    "two_processes": (r"relative error ([\d.]+)", lambda one, two: abs(one - two) < 0.005 and two < 0.4),
    "unmixing": (
        r"abundance error ([\d.]+)",
        lambda free, positive, simplex: simplex < positive < free and simplex < 0.1,
    ),
}


@pytest.mark.parametrize(
    "page",
    quick(PAGES, ROOT / "README.md", ROOT / "docs/coding.md", ROOT / "docs/streams.md"),
    ids=lambda page: page.name,
)
def test_page(page, tmp_path, monkeypatch, usual_promotion):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.slow
def test_docstrings():
    names = [
        found.name for found in pkgutil.walk_packages(jd.__path__, "jaxdict.") if not found.name.endswith("_kernels")
    ]
    results = [doctest.testmod(importlib.import_module(n), globs=GLOBALS) for n in names]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, tmp_path):
    output = run_python(example, "--small", "--output", tmp_path)
    pattern, holds = CLAIMS[example.stem]
    assert holds(*map(float, re.findall(pattern, output))), output
    written = re.findall(r"wrote (.*)", output)
    assert written and all(min(iio.imread(picture).shape[:2]) >= 64 for picture in written)


def test_public_functions_and_classes_are_documented():
    modules = jd.conv, jd.metrics, jd.native, jd.nn, jd.patches, jd.plot, jd.sklearn
    public = [vars(jd)[name] for name in jd.__all__ if callable(vars(jd)[name])]
    public += [vars(module)[name] for module in modules for name in vars(module).get("__all__", ())]
    public += [value for module in modules for name, value in vars(module).items() if is_own(module, name, value)]
    reference = (ROOT / "docs/api.md").read_text()
    for value in public:
        assert ">>>" in value.__doc__, value
        assert re.search(rf"\b{value.__name__}\n|{value.__module__.removesuffix('.library')}\n", reference), value
        if inspect.isfunction(value):
            assert all(f"{name}:" in value.__doc__ for name in inspect.signature(value).parameters), value
            assert "Returns:" in value.__doc__ or value is jd.save, value


def is_own(module, name, value):
    return inspect.isfunction(value) and value.__module__ == module.__name__ and not name.startswith("_")
