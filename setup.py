"""Builds the CPU kernels. If that fails the install goes on, and jaxdict runs on pure JAX."""

import sys
import sysconfig
from glob import glob
from importlib.metadata import distribution

from setuptools import Extension, setup

# The kernels are loaded by ctypes, so one build serves every later Python. Free-threaded ones have no such tag.
LIMITED_API = not sysconfig.get_config_var("Py_GIL_DISABLED")


def kernels() -> Extension:
    jaxlib = distribution("jaxlib")
    target = ["-mmacosx-version-min=11.0"] if sys.platform == "darwin" else []  # For aligned `new`.
    return Extension(
        "jaxdict.native._kernels",
        sources=["jaxdict/native/src/module.cc"],
        depends=sorted(glob("jaxdict/native/src/*.h")),
        define_macros=[("JAXDICT_JAXLIB_VERSION", f'"{jaxlib.version}"')],
        extra_compile_args=[
            *("-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"),
            *("-isystem", str(jaxlib.locate_file("jaxlib/include"))),
            *target,
        ],
        extra_link_args=target,
        optional=True,
        py_limited_api=LIMITED_API,
    )


setup(
    ext_modules=[] if sys.platform == "win32" else [kernels()],  # They need GCC's extensions and POSIX.
    options={"bdist_wheel": {"py_limited_api": "cp315" if sys.version_info >= (3, 15) else "cp311"}}
    if LIMITED_API
    else {},
)
