"""Builds the CPU kernels. If that fails the install goes on, and jaxdict runs on pure JAX."""

from glob import glob
from importlib.metadata import distribution

from setuptools import Extension, setup

jaxlib = distribution("jaxlib")

kernels = Extension(
    "jaxdict.native._kernels",
    sources=["jaxdict/native/src/module.cc"],
    depends=sorted(glob("jaxdict/native/src/*.h")),
    define_macros=[("JAXDICT_JAXLIB_VERSION", f'"{jaxlib.version}"')],
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fvisibility=hidden"),
        *("-isystem", str(jaxlib.locate_file("jaxlib/include"))),
    ],
    optional=True,
    py_limited_api=True,  # Loaded by ctypes, so one build serves every Python version.
)

setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
