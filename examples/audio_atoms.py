"""Learns atoms from frames of sound, and compares them with cosines at the same sparsity.

The sound is your own WAV file, or else a synthetic tune of plucked strings.
"""

import jax
import numpy as np
from common import command_line, save
from scipy.io import wavfile

import jaxdict as jd

parser = command_line(__doc__)
parser.add_argument("sound", nargs="?", help="your own WAV file")
arguments = parser.parse_args()
FRAME, ATOMS = 128, 128


def plucked_tune(notes, rate=8000):
    rng, times = np.random.default_rng(0), np.arange(rate // 2)[:, None] / rate
    sound, harmonics = np.zeros((notes + 2) * rate // 4), np.arange(1, 7)
    for note, semitones in enumerate(rng.choice([0, 3, 5, 7, 10, 12], notes)):
        pitch = 110 * 2 ** (semitones / 12)
        partials = np.sin(2 * np.pi * pitch * harmonics * times) * np.exp(-4 * harmonics * times) / harmonics
        sound[note * rate // 4 :][: len(times)] += partials.sum(1)
    return sound + 0.005 * rng.normal(size=len(sound))


sound = wavfile.read(arguments.sound)[1] if arguments.sound else plucked_tune(20 if arguments.small else 120)
sound = sound.reshape(len(sound), -1).mean(1)  # To mono.
split = len(sound) * 4 // 5
training, held_out = (jd.patches.extract(part - sound.mean(), FRAME, stride=13) for part in np.split(sound, [split]))

key = jax.random.key(0)
learner = jd.Alternating(jd.OMP(4), jd.BlockDescent())
state = learner.init(jd.sample_dictionary(key, training, ATOMS))
state, _ = jd.fit(
    learner, state, training, key=key, steps=40 if arguments.small else 500, batch_size=512, progress=True
)

for name, D in (("cosines", jd.dct_dictionary(FRAME, ATOMS)), ("learned", state.dictionary)):
    codes = jd.encode(learner.coder, D, held_out)
    print(f"{name}: held-out relative error {jd.metrics.relative_error(held_out, codes.decode(D)):.3f} with 4 atoms")

ax = jd.plot.atoms(state.dictionary[np.argsort(-codes.usage())[:32]], FRAME)
ax.set_title("the 32 most used atoms")
save(ax.figure, arguments, "audio_atoms.png")
