import contextlib
import os

import jax
import pytest

import jaxdict as jd

os.environ["MPLBACKEND"] = "agg"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Workers and child processes share a GPU.
# Compiling takes most of the suite's time, and these shorten it, in child processes too.
# test_default_flags.py runs each coder, rule and restoration without them.
QUICK_COMPILING = ["--xla_backend_optimization_level=1", "--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):
    QUICK_COMPILING.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILING))
jax.config.update("jax_num_cpu_devices", 4)  # For the tests of sharding.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture(autouse=True, scope="session")
def _share_compiled_code(tmp_path_factory, worker_id):
    """Among the files, workers and child processes of one run, unless the environment names a cache."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent
    jax.config.update(
        "jax_compilation_cache_dir", os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(folder / "jax"))
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("slow_in_jax") and item.callspec.params["path"] == "jax":
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Unoptimised code compiles sooner still, but can run ten times as long."""
    as_users_compile = not os.environ["XLA_FLAGS"]
    jax.config.update("jax_disable_most_optimizations", not (as_users_compile or item.get_closest_marker("optimised")))


@pytest.fixture(params=["native", "jax"])
def path(request):
    """Runs a test on the CPU kernels, and again in pure JAX."""
    if request.param == "native" and not jd.native.enabled():
        pytest.skip(jd.native.describe())
    if request.param == "jax" and jd.native.enabled() and jax.default_backend() != "cpu":
        pytest.skip("an accelerator has only one path")
    with jd.native.disabled() if request.param == "jax" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def kernels():
    """For tests that compare the two paths."""
    if not jd.native.enabled():
        pytest.skip(jd.native.describe())


@pytest.fixture
def usual_promotion():
    """For code that is not jaxdict's, such as optax and the manual's."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    yield
    jax.clear_caches()  # Thousands of live programs would pass the limit on memory maps.
