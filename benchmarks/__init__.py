"""Speed and quality beside other libraries. Run `python -m benchmarks --help`."""

import os
import platform
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))  # For the float64 references and checks.

# OpenBLAS reads these as it loads. SPAMS is quickest with its own threads over a serial BLAS, and
# its OpenBLAS does not know recent processors. Other peers get their BLAS threads back in `harness`.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Leaves room on a GPU for peers.
if platform.system() == "Linux" and platform.machine() == "x86_64":
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if "avx512f" in Path("/proc/cpuinfo").read_text() else "Haswell"
