import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import close, normal, planted
from skimage import data

import jaxdict as jd

pytestmark = pytest.mark.usefixtures("usual_promotion")
D, _, X = planted(0, n=200)


def train(model, loss, steps, rate):
    optimiser = optax.adam(rate)

    def step(state, _):
        value, gradient = jax.value_and_grad(loss)(state[0])
        change, moments = optimiser.update(gradient, state[1])
        return (optax.apply_updates(state[0], change), moments), value

    (model, _), losses = jax.lax.scan(step, (model, optimiser.init(model)), length=steps)
    return model, losses


def test_the_coding_layer_learns_its_atoms_and_a_valid_penalty():
    layer = jd.nn.SparseCoding(jd.Lasso(0.3), 3 * planted(1)[0])
    close(layer(X), jd.encode(jd.Lasso(0.3), planted(1)[0], X).dense(), 1e-3)
    trained, losses = train(layer, lambda layer: jnp.mean((layer(X) @ layer.atoms - X) ** 2), 30, 0.02)
    assert losses[-1] < 0.1 * losses[0] and abs(trained.coder.l1) < 0.1
    close(jd.nn.SparseCoding(jax.tree.map(jnp.negative, layer.coder), layer.dictionary)(X), layer(X))


@pytest.mark.slow
def test_lista_starts_as_ista_and_learns_to_beat_it():
    exact = jd.encode(jd.Lasso(0.2), D, X).dense()
    close(jd.nn.LISTA(D, 0.2, steps=1500)(X[0]), exact[0], 1e-3)
    trained, _ = train(
        jd.nn.LISTA(D, 0.2, steps=3), lambda lista: jnp.mean((lista(X[:150]) - exact[:150]) ** 2), 150, 0.01
    )
    before, after = (
        jd.metrics.relative_error(exact[150:], lista(X[150:])) for lista in (jd.nn.LISTA(D, 0.2, 3), trained)
    )
    assert after < 0.9 * before


def test_the_denoiser_trains_and_suits_any_size_and_units():
    crops = np.array(jd.patches.extract(data.astronaut()[..., 1], (20, 20), stride=20), np.float32)
    clean = crops[np.argsort(-crops.std((1, 2)))[:256:2]]
    other = data.camera()[150:187, 250:303]
    noisy, test = clean + 25 * normal(0, *clean.shape), other + 25 * normal(1, 37, 53)
    start = jd.nn.PatchDenoiser(jd.dct_dictionary((4, 4), 25), (4, 4), steps=3)
    model, _ = train(start, lambda model: jnp.mean((jax.vmap(model, (0, None))(noisy, 25) - clean) ** 2), 60, 0.02)
    apply = jax.jit(lambda model, noisy, noise_std: model(noisy, noise_std))
    before, after = (jd.metrics.psnr(other, apply(m, test, 25.0), 255) for m in (start, model))
    assert after > max(before + 0.5, 25) and np.ptp(model.log_weights) > 0.1
    close(apply(model, test / 255 + 3, 25 / 255), apply(model, test, 25.0) / 255 + 3)
    with pytest.raises(ValueError, match="2 axes"):
        model(np.ones((8, 8, 3)), 25)
