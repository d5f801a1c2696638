import argparse
import platform
from pathlib import Path

import jax

import jaxdict as jd

from . import (
    accelerator,
    classification,
    coding,
    constrained,
    convolution,
    denoising,
    inverse_problems,
    learning,
    memory,
    scripts,
    tables,
    trained_denoiser,
    transforms,
    video,
)
from .harness import CORES, Options

BENCHMARKS = {
    function.__name__: function
    for module in (
        coding,
        constrained,
        learning,
        convolution,
        denoising,
        inverse_problems,
        video,
        classification,
        tables,
        transforms,
        trained_denoiser,
        memory,
        scripts,
        accelerator,
    )
    for function in module.BENCHMARKS
}

parser = argparse.ArgumentParser(
    prog="python -m benchmarks",
    epilog="\n".join(f"{name:20}{function.__doc__.splitlines()[0]}" for name, function in BENCHMARKS.items()),
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("names", nargs="+", choices=BENCHMARKS, metavar="name", help="benchmarks to run, of those below")
parser.add_argument("--data", type=Path, help="the folder of data sets that docs/performance.md describes")
parser.add_argument("--output", type=Path, default=Path("output"), help="where pictures go")
parser.add_argument("--repeats", type=int, default=7, help="timed runs of each contender; a slow one gets three")
parser.add_argument("--scale", type=float, default=1, help="multiplies the size of each workload")
parser.add_argument("--skip", nargs="*", default=[], help="contenders to leave out, such as scikit-learn")
arguments = parser.parse_args()

device = jax.devices()[0].device_kind
print(f"JAX {jax.__version__} on {device}, {CORES} {platform.machine()} cores, CPU path {jd.native.describe()}")
for name in arguments.names:
    print(f"\n## {name}: {BENCHMARKS[name].__doc__.splitlines()[0]}\n", flush=True)
    jax.clear_caches()
    BENCHMARKS[name](Options(arguments.data, arguments.output, arguments.repeats, arguments.scale, arguments.skip))
