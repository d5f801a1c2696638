"""Learns from an endless stream of image patches, then reports on the dictionary's health.

Training patches come from three photographs that scikit-image ships, and validation patches from a
fourth. With --checkpoint, stop it at any point and run it again: it goes on from there.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from common import command_line, save
from skimage import color, data

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("--checkpoint", help="a file to save to and resume from")
arguments = parser.parse_args()
rng = np.random.default_rng(0)


def draw(image, count):
    """Centred 8×8 patches of norm at most 1. Faint ones stay faint, so their grain is not learned."""
    windows = np.lib.stride_tricks.sliding_window_view(image, (8, 8))
    patches = windows[*(rng.integers(size, size=count) for size in windows.shape[:2])].reshape(count, 64)
    patches = patches - patches.mean(1, keepdims=True)
    return patches / np.maximum(np.linalg.norm(patches, axis=1, keepdims=True), 0.2)


def batches(images):
    while True:
        yield np.concatenate([draw(image, 170) for image in images])


stream = batches([color.rgb2gray(image) for image in (data.astronaut(), data.coffee(), data.chelsea())])
validation = draw(data.camera() / 255, 4096)

key = jax.random.key(0)
learner = jd.Alternating(jd.Lasso(0.15), jd.BlockDescent())
state, history = jd.fit_stream(
    learner,
    learner.init(jd.sample_dictionary(key, next(stream), 256)),
    stream,
    key=key,
    steps=40 if arguments.small else 2000,
    validation=validation,
    validate_every=20,
    checkpoint=arguments.checkpoint,
    progress=True,
)

D = state.dictionary
codes = jd.encode(learner.coder, D, validation)
print(f"relative error on the validation set  {jd.metrics.relative_error(validation, codes.decode(D)):.3f}")
print(f"non-zeros in a code                   {codes.nonzeros().mean():.1f}")
print(f"unused atoms                          {np.sum(codes.usage() == 0)}")
print(f"uses that go to the top fifth         {jd.metrics.usage_concentration(codes):.0%} (over 80% is wasteful)")
print(f"coherence                             {jd.metrics.coherence(D):.3f}")
print(f"atoms replaced on the way             {history.replaced.sum()}")

figure, axes = plt.subplots(2, 2, figsize=(11, 9), layout="constrained")
jd.plot.atoms(D, ax=axes[0, 0])
jd.plot.history(history, ax=axes[0, 1])
jd.plot.sparsity(codes, ax=axes[1, 0])
jd.plot.usage(codes, ax=axes[1, 1])
save(figure, arguments, "stream_patches.png")
