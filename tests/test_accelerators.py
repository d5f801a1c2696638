"""Every public function lowers for GPUs and TPUs, at full precision and without calls to the host.

The branches that only they take are also run, on the CPU.
"""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import CHECKS
from helpers import KEY, close, normal, planted, quick, random_mask, slow

import jaxdict as jd
from jaxdict._runtime import host
from jaxdict._runtime.sharding import Shards

D, _, X = planted(0)
MASK, LABELS, SENSING = random_mask(0, X.shape), np.arange(len(X)) % 3, normal(0, 8, 16)
OMP, FDDL = jd.OMP(3), jd.FDDL(3, 8)


def coded(coder, mask=None):
    return lambda D, X: jd.encode(coder, D, X, mask).decode(D)


def learned(rule, coder=OMP, **options):
    learner = jd.Alternating(coder, rule)
    return lambda D, X: jd.fit(learner, learner.init(D), X, key=KEY, steps=2, **options)[0].dictionary


def classified(D, X):
    state, _ = jd.fit(FDDL, FDDL.init(KEY, X, LABELS), X, labels=LABELS, key=KEY, steps=2)
    return FDDL.class_errors(state, X), jd.fisher_codes(FDDL, D, X, LABELS)


def classified_locally(D, X):
    fddl = jd.FDDL(3, 8, local=True)
    state, _ = jd.fit(fddl, fddl.init(KEY, X, LABELS, MASK), X, labels=LABELS, mask=MASK, key=KEY, steps=2)
    return fddl.class_errors(state, X)


def classified_by_views(D, X):
    multi, views, labels, src = jd.MultiView(FDDL, 0.1), (X, -X), (LABELS, LABELS), jd.SRC(3)
    state, _ = multi.step(multi.init(KEY, views, labels), views, labels=labels, key=KEY)
    return multi.predict(state, views), src.predict(src.init(X, LABELS), X)


def measured(D, X):
    codes, metrics = jd.encode(OMP, D, X), jd.metrics
    errors = metrics.psnr(X, codes.decode(D), 1)
    health = metrics.usage_concentration(codes), metrics.coherence(D), metrics.atoms_recovered(D, X)
    return errors, metrics.relative_error(X, -X), health, jd.sample_dictionary(KEY, X, 5), codes.dense()


def layered(D, X):
    denoiser = jd.nn.PatchDenoiser(D, (4, 4), steps=2)
    return jd.nn.SparseCoding(OMP, D)(X), jd.nn.LISTA(D, 0.1)(X), denoiser(X, 0.1)


def convolved(coder):
    return lambda D, X: jd.conv.encode(coder, D[:15].reshape(5, 3, 16), X, MASK).decode(D[:15].reshape(5, 3, 16))


def learned_filters(D, X):
    X = X - jd.conv.baseline(X, (4, 4))
    D = jd.conv.sample_dictionary(KEY, X, 3, (4, 4))
    learner = jd.conv.Alternating(jd.Lasso(0.1 * jd.conv.max_l1(D, X)), constraint=jd.conv.RankOne())
    return jd.fit(learner, learner.init(D), X, key=KEY, steps=2)[0].dictionary


DIFFERENTIABLE = {
    "omp": coded(OMP),
    "omp-masked": coded(jd.OMP(20, 0.1, order_recursive=True), MASK),
    "omp-positive": coded(jd.OMP(3, positive=True, order_recursive=True)),
    "lasso": coded(jd.Lasso(0.1), MASK),
    "group-lasso": coded(jd.GroupLasso(0.1, np.arange(24) // 2)),
    "joint-lasso": coded(jd.JointLasso(0.1)),
    "matching-pursuit": coded(jd.MatchingPursuit(3)),
    "simplex": coded(jd.Simplex(), MASK),
    "basis-pursuit": coded(jd.BasisPursuit(0.1)),
    "bayes": coded(jd.SparseBayes(sparsity=3), MASK),
    "posterior": lambda D, X: jd.posterior(jd.SparseBayes(0.1), jnp.tile(D, 2), jnp.tile(X, 2)).variance,
    "mod": learned(jd.MOD(), mask=MASK),
    "ksvd-exact": learned(jd.KSVD(exact=True)),
    "block-descent": learned(jd.BlockDescent(), jd.Lasso(0.1), batch_size=16),
    "fddl": classified,
    "fddl-local": classified_locally,
    "conv-lasso": convolved(jd.Lasso(0.1)),
    "conv-pursuit": convolved(jd.MatchingPursuit(3)),
    "layers": layered,
    "sensing": lambda D, X: jd.recover_blocks(OMP, D, jd.sense_blocks(X, SENSING, (4, 4)), SENSING, X.shape, (4, 4)),
}
OTHERS = {
    "ksvd": learned(jd.KSVD(), mask=MASK, validation=X, patience=1),
    "gradient": learned(jd.Gradient(optax.adam(0.1))),
    "multi-view": classified_by_views,
    "denoise": lambda D, X: jd.denoise(X, 0.1, key=KEY),
    "denoise, with no level": lambda D, X: jd.denoise(jnp.tile(X[..., None], (2, 3, 2)), key=KEY),
    "reconstruct": lambda D, X: jd.reconstruct(X, lambda x: x + jnp.roll(x, 1, 0), X.shape, 0.1, key=KEY),
    "inpaint": lambda D, X: jd.inpaint(X, MASK, key=KEY),
    "conv-learning": learned_filters,
    "metrics": measured,
}


def operations(traced, platform, name):
    def within(operation):
        yield operation
        for region in operation.regions:
            for block in region:
                for inner in block:
                    yield from within(inner.operation)

    module = traced.lower(lowering_platforms=(platform,)).compiler_ir()
    yield from (operation for operation in within(module.operation) if operation.name == f"stablehlo.{name}")


def is_windowed(scatter):
    """Whether it writes more than one entry for an index. A TPU runs that as a serial loop."""
    window = re.search(r"update_window_dims = \[(.*?)]", str(scatter.attributes["scatter_dimension_numbers"]))
    return window and any(scatter.operands[-1].type.shape[int(axis)] > 1 for axis in window[1].split(","))


def check_lowering(function, D=D, X=X):
    traced = jax.jit(function).trace(D, X)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        products = [line for line in text.splitlines() if re.search(r"stablehlo\.(dot|convolution)", line)]
        assert products and not [product for product in products if product.count("HIGHEST") != 2]
        assert not re.search(r"callback|jaxdict_\w+\(|lapack|stablehlo\.(send|recv|outfeed)", text)
    assert not re.search(r"bitcast_convert.*[fi]64>", text)
    assert not any(map(is_windowed, operations(traced, "tpu", "scatter")))


@pytest.mark.parametrize("name", quick(DIFFERENTIABLE, "omp", "lasso", "bayes", "fddl"))
def test_functions_and_their_derivatives(name):
    function = jax.jit(DIFFERENTIABLE[name])
    gradient = jax.grad(lambda D, X: sum(leaf.sum() for leaf in jax.tree.leaves(function(D, X))), (0, 1))
    check_lowering(lambda D, X: (function(D, X), gradient(D, X)))


@pytest.mark.parametrize("name", quick(OTHERS, "ksvd", "denoise", "metrics"))
def test_other_functions(name):
    check_lowering(OTHERS[name])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_types_are_never_mixed_when_64_bits_are_on(x64, dtype):
    real_only = ("omp-positive", "fddl", "fddl-local", "multi-view", "layers") if dtype == np.complex64 else ()
    with jd.native.disabled():
        for name, function in (DIFFERENTIABLE | OTHERS).items():
            if name not in real_only:
                assert jax.tree.leaves(jax.eval_shape(function, D.astype(dtype), X.astype(dtype)))


def test_a_kernels_call_exports_under_vmap_and_shard_map():
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    rows = jax.sharding.NamedSharding(mesh, jax.P("rows"))
    code = jax.shard_map(jax.vmap(lambda x: coded(OMP)(D, x)), mesh=mesh, in_specs=rows.spec, out_specs=rows.spec)
    text = jax.jit(code).trace(jax.device_put(X, rows)).lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text and "jaxdict_omp" not in text


def test_accelerators_take_large_batches_whole():
    signals = jax.ShapeDtypeStruct((100_000, 64), np.float32)
    with jd.native.disabled():
        traced = jax.jit(jd.encode).trace(jd.OMP(8), normal(0, 256, 64), signals)
    cpu, gpu = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in ("cpu", "cuda"))
    assert "100000x256xf32" in gpu and "100000x256xf32" not in cpu


@pytest.mark.slow
@pytest.mark.parametrize("name", ["omp", "simplex", "block-descent", "mod"])
def test_many_atoms_and_signals(name):
    """They take other branches: sparse products, and the later stages of the lasso."""
    function = {"simplex": coded(jd.Simplex()), "mod": learned(jd.MOD())}.get(name, DIFFERENTIABLE[name])
    check_lowering(jax.grad(lambda D, X: function(D, X).sum(), (0, 1)), normal(0, 600, 16), normal(1, 64, 16))


def test_no_loop_over_the_atoms_waits_for_the_data():
    """On a GPU, each test of such a loop, and each branch, is a round trip to the host."""

    def control_flow(rule):
        codes = jd.encode(OMP, D, X, MASK)
        scalars = jnp.int32(len(X)), jnp.float32(1), jnp.float32(1)
        batch = jd.CodedBatch(codes, X - codes.decode(D), MASK, *scalars, Shards(), jnp.zeros(len(D)))
        traced = jax.jit(type(rule).update).trace(rule, rule.init(D), D, batch)
        choices = [case.operands[0].owner.name for case in operations(traced, "cuda", "case") if len(case.regions) > 1]
        branches = sum(choice != "stablehlo.constant" for choice in choices)
        return sum(1 for _ in operations(traced, "cuda", "while")), branches

    # Each of these loops is a `scan`: over the atoms, and within that, over the rounds of an exact fit.
    assert control_flow(jd.KSVD()) == control_flow(jd.BlockDescent()) == (1, 0)
    assert control_flow(jd.KSVD(exact=True)) == (2, 0)


@contextlib.contextmanager
def pretending(platform):
    """The CPU takes the branches of this platform, and treats its own memory as an accelerator's."""

    def choose(*operands, default, **branches):
        return branches.get(platform, default)(*operands)

    with pytest.MonkeyPatch.context() as patch, jd.native.disabled():
        patch.setattr(jax.lax, "platform_dependent", choose)
        patch.setattr(jax, "default_backend", lambda: platform)
        patch.setattr(host, "_is_movable", lambda array: array.nbytes <= 1024)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.mark.parametrize("name", quick(CHECKS, "OMP", "KSVD"))
@pytest.mark.optimised
def test_the_accelerators_branches_match_float64(name, usual_promotion):
    check, limit = CHECKS[name]
    with pretending("gpu" if "parallel" in name else "tpu"):
        assert check() <= limit


@pytest.mark.parametrize("name", ["omp", slow("group-lasso"), slow("mod"), slow("posterior")])
def test_the_accelerators_branches_give_the_same_derivatives(name):
    atoms = normal(0, 120, 16) if name in ("omp", "mod") else D
    function = jax.value_and_grad(lambda D, X: jnp.sum(DIFFERENTIABLE[name](D, X) ** 3), (0, 1))
    expected = function(atoms, X)
    with pretending("tpu"):
        for found, wanted in zip(*map(jax.tree.leaves, (function(atoms, X), expected)), strict=True):
            close(np.ravel(found), np.ravel(wanted), 2e-3)


@pytest.mark.slow
def test_large_arrays_stay_on_an_accelerator():
    signals = jnp.asarray(normal(0, 300, 16))
    learner = jd.Alternating(jd.MatchingPursuit(2), jd.MOD(), upkeep=None)

    def results():
        codes = jd.encode(learner.coder, D, signals)
        fitted = [jd.fit(learner, learner.init(D), signals, key=KEY, steps=2, batch_size=size) for size in (None, 100)]
        error = jd.metrics.relative_error(signals, codes.decode(D))
        return codes.dense(), codes[7:].nonzeros(), error, *(state.dictionary for state, _ in fitted)

    expected = results()
    with pretending("gpu"):
        for found, wanted in zip(results(), expected, strict=True):
            close(found, wanted, 1e-3)


@pytest.mark.parametrize("name", ["matching-pursuit", slow("omp"), slow("basis-pursuit")])
def test_an_export_takes_any_number_of_signals(name):
    function = jax.jit(DIFFERENTIABLE[name])
    signals = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16"), np.float32)
    with jd.native.disabled():
        exported = jax.export.export(function)(D, signals)
    for count in (1, 300):
        close(exported.call(D, normal(0, count, 16)), function(D, normal(0, count, 16)), 1e-3)


def test_learning_and_restoration_refuse_a_symbolic_shape():
    signals = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16"), np.float32)
    learner = jd.Alternating(jd.OMP(2), jd.MOD())
    for function in (
        lambda X: jd.fit(learner, learner.init(D), X, key=KEY, steps=1),
        lambda X: jd.denoise(X, 0.1, key=KEY),
    ):
        with pytest.raises(ValueError, match="must have a fixed shape in an export"):
            jax.export.export(jax.jit(function))(signals)
