"""Speed as a script meets it: in a fresh process, with no compilation cache, and with sizes that change."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from skimage import data as photographs

import jaxdict as jd

from . import data
from .harness import CORES, KEY, print_table, resident_megabytes, timed

ROOT = Path(__file__).parent.parent
OURS = "import jax, jaxdict as jd\nkey = jax.random.key(0)\n"


def _python(code, folder, threads=1):
    """A child that has the arrays of `folder`/inputs.npz as `inputs`."""
    environment = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    command = [sys.executable, "-c", f"import numpy as np\ninputs = np.load('inputs.npz')\n{code}"]
    environment["OPENBLAS_NUM_THREADS"] = str(threads)
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def _output(code, folder, threads=1):
    with _python(code, folder, threads) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, code
    return output


def _race_scripts(title, peer_name, peer, ours, **inputs):
    """The medians of three alternating runs of each."""
    threads = 1 if peer_name == "SPAMS" else CORES
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), **inputs)
        runs = lambda: _output(peer, folder, threads), lambda: _output(OURS + ours, folder, CORES)
        theirs, mine = np.median([[timed(run)[0] for run in runs] for _ in range(3)], axis=0)
    return title, peer_name, f"{theirs:.2f}", f"{mine:.2f}", f"{theirs / mine:.2g}"


def _denoising_scripts(title, images):
    noisy = {str(seed): image + 25 * data.gaussian(seed, *image.shape) for seed, image in enumerate(images)}
    peer = "import bm3d\nfor noisy in inputs.values(): bm3d.bm3d(noisy, 25)"
    return _race_scripts(
        title, "bm3d", peer, "for noisy in inputs.values(): np.asarray(jd.denoise(noisy, 25, key=key))", **noisy
    )


def whole_scripts(options):
    """Whole scripts, from starting Python to its exit, beside the peers' scripts."""
    rng = np.random.default_rng(0)
    images = data.read_images(options.file("bsd68"))[: options.size(20)]
    cropped = [image[rng.integers(40) :, rng.integers(40) :] for image in images]
    D, X = data.patch_dictionary(options), data.patches(options, 102400)
    spams = "import spams\nX, D = inputs['X'].T, inputs['D'].T\n"
    online = f"lambda1=0.15, batchsize=512, numThreads={CORES}, verbose=False"
    learning = "learner = jd.Alternating(jd.Lasso(0.15), jd.BlockDescent())\nX = inputs['X']\n"

    def rows():
        yield _denoising_scripts("denoise one 512×512 picture", [photographs.camera()])
        yield _denoising_scripts(f"denoise {len(cropped)} pictures, each of its own size", cropped)
        yield _race_scripts(
            "order-recursive OMP on 102,400 patches",
            "SPAMS",
            spams + f"spams.omp(X, D, L=8, eps=0.0, lambda1=0.0, numThreads={CORES})",
            "np.asarray(jd.encode(jd.OMP(8, order_recursive=True), inputs['D'], inputs['X']).values)",
            D=D,
            X=X,
        )
        for batches in (200, 2000):
            yield _race_scripts(
                f"online learning, {batches:,} batches of 512",
                "SPAMS",
                f"{spams}spams.trainDL(X, D=X[:, :256], iter={batches}, {online})",
                learning + f"jd.fit(learner, learner.init(X[:256]), X, key=key, steps={batches}, batch_size=512)",
                D=D,
                X=X,
            )

    print_table(["", "peer", "its seconds", "ours", "speed-up"], rows())


_FIRST_FIT = """
import time
learner, X = jd.Alternating({parts}), inputs["X"]
state, times = learner.init(X[:256]), []
for _ in range(2):
    start = time.perf_counter()
    jax.block_until_ready(jd.fit(learner, state, X, key=key, steps=2, batch_size={size}))
    times.append(time.perf_counter() - start)
print(times[0] - times[1])
"""


def first_call(options):
    """Seconds that a process's first `fit` takes over a warm one. The coders' own first calls are in their tables."""
    learners = {
        "jd.OMP(8), jd.KSVD()": None,
        "jd.OMP(8), jd.MOD()": None,
        "jd.Lasso(0.15), jd.BlockDescent()": 512,
        "jd.SparseBayes(0.02, steps=10), jd.KSVD()": 128,
    }
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), X=data.patches(options, 4096))

        def row(parts):
            code = OURS + _FIRST_FIT.format(parts=parts, size=learners[parts])
            native = np.median([float(_output(code, folder)) for _ in range(5)])
            pure = float(_output("import os; os.environ['JAXDICT_NATIVE'] = '0'\n" + code, folder))
            return parts, f"{native:.2f}", f"{pure:.1f}"

        print_table(["", "jaxdict", "pure JAX"], map(row, learners))


def new_sizes(options):
    """What a size that is new to the process costs over a warm call, and the memory after 2,000 of them."""
    D, X = data.patch_dictionary(options), data.patches(options, 24000)
    noisy = photographs.camera() + 25 * data.gaussian(0, 512, 512)
    seen = np.random.default_rng(0).random(noisy.shape) < 0.5
    learner = jd.Alternating(jd.OMP(8), jd.KSVD())
    calls = {
        "encode, by signals": lambda i: jd.encode(jd.OMP(8), D, X[: 20000 + 371 * i]),
        "fit, by signals": lambda i: jd.fit(learner, learner.init(D), X[: 10000 + 371 * i], key=KEY, steps=10),
        "fit, by steps": lambda i: jd.fit(learner, learner.init(D), X[:10000], key=KEY, steps=10 + i),
        "denoise": lambda i: jd.denoise(noisy[: 400 + 7 * i, : 500 - 13 * i], 25, key=KEY),
        "inpaint": lambda i: jd.inpaint(*(a[: 100 + 3 * i, : 120 - 5 * i] for a in (noisy, seen)), key=KEY),
    }

    def row(name):
        calls[name](0)
        new, warm = np.transpose([[timed(lambda i=i: calls[name](i))[0] for _ in range(2)] for i in range(1, 6)])
        return name, f"{np.median(warm):.3f}", f"{np.median(new - warm):.3f}", f"{np.max(new - warm):.3f}"

    print_table(["", "warm, s", "a new size adds, median", "at most"], map(row, calls))
    print()
    sizes = np.random.default_rng(0).permutation(options.size(2000)) + 1

    def serve(part):
        seconds = timed(lambda: sum(len(jd.encode(jd.OMP(8), D, X[:size]).decode(D)) for size in part))[0]
        return len(part), f"{seconds:.2f}", f"{resident_megabytes('VmRSS'):.0f}"

    print_table(["further batch sizes", "seconds", "resident MB"], map(serve, np.array_split(sizes, 4)))


_LONG_JOBS = {
    "encode": "jd.encode(jd.SparseBayes(0.02), X[:256], X[:size])",
    "fit": "jd.fit(learner, learner.init(X[:256]), X, key=key, steps=size, progress=True)",
    "denoise": "jd.denoise(np.tile(X[:4096].reshape(512, 512), (1 + size // 2000, 1)), 0.1, key=key)",
    "inpaint": "jd.inpaint(*(np.tile(a, (1 + size // 9999, 1)) for a in (X[:1024].reshape(256, 256), seen)), key=key)",
}


def interrupts(options):
    """Seconds from Ctrl-C to the exit of the process, in long jobs that have been compiled."""
    setup = "X, seen = inputs['X'], inputs['seen']\nlearner = jd.Alternating(jd.OMP(8), jd.KSVD())\n"
    setup += "import sys; sys.stderr = sys.stdout\n"
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), X=data.patches(options, 102400), seen=data.gaussian(0, 256, 256) > 0)

        def row(name):
            job = _LONG_JOBS[name]
            with _python(
                f"{OURS}{setup}size = 2\n{job}\nprint('ready', flush=True)\nsize = 100_000\n{job}", folder
            ) as child:
                next(line for line in child.stdout if "ready" in line)
                time.sleep(3)
                child.send_signal(signal.SIGINT)
                seconds, (output, _) = timed(child.communicate)
            assert "KeyboardInterrupt" in output
            return name, f"{seconds:.2f}"

        print_table(["", "seconds"], map(row, _LONG_JOBS))


def build(options):
    """Seconds for `pip install` of a fresh copy of the source, and for the same again."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "jaxdict", Path(folder, "jaxdict"), ignore=shutil.ignore_patterns("*.so"))
        for name in ("pyproject.toml", "CMakeLists.txt", "README.md"):
            shutil.copy(ROOT / name, folder)
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-qq",
            "--no-deps",
            "--upgrade",
            "--target",
            "installed",
            ".",
        ]
        times = [timed(lambda: subprocess.run(command, cwd=folder, check=True))[0] for _ in range(2)]
        assert list(Path(folder, "installed").rglob("*.so"))
    print_table(["first", "again"], [[f"{seconds:.0f}" for seconds in times]])


BENCHMARKS = [whole_scripts, first_call, new_sizes, interrupts, build]
