"""Convolutional coding and learning, beside SPORCO and alphacsc."""

import functools
import itertools

import jax
import numpy as np
import scipy.ndimage
import scipy.signal

import jaxdict as jd

from . import data
from .harness import KEY, Contender, ours, print_table, race, threaded, timed
from .memory import report

FIVE_MINUTES = 108_000
BEAT = 256  # Samples in an atom for the ECG.


def ecg(options):
    """The whole record in millivolts, without its drift."""
    record = np.load(options.file("mitdb_119.npz"))
    millivolts = record["signal"][:, 0] / record["units_per_mv"]
    return scipy.signal.sosfiltfilt(scipy.signal.butter(2, 0.5, "high", fs=360, output="sos"), millivolts).astype("f")


def random_windows(x):
    starts = np.random.default_rng(0).integers(len(x) - BEAT, size=8)
    return data.unit(np.stack([x[start : start + BEAT] for start in starts]))


def objective(D, x, l1, codes):
    """In float64, for one signal."""
    codes = np.asarray(codes, float)
    residual = x - sum(scipy.signal.fftconvolve(z, atom.astype(float)) for z, atom in zip(codes, D, strict=True))
    return np.sum(residual**2) / 2 + l1 * np.abs(codes).sum()


def _coded(coder, D, X):
    return jd.conv.encode(coder, D, X).dense()


def _race_coders(options, peer, D, x, l1, positive):
    """Ours by default, and at the loosest tolerance of a few that still reaches the peer's objective."""
    score = functools.partial(objective, D, x, l1)
    peer = Contender(*peer, score)
    target = score(peer.run())
    coders = (jd.Lasso(l1, positive=positive, tolerance=tolerance) for tolerance in (0.3, 0.1, 0.03, 0.01, 1e-3, 1e-6))
    loose = next(coder for coder in coders if score(_coded(coder, D, x)) <= target)
    default = ours(functools.partial(_coded, jd.Lasso(l1, positive=positive), D, x), score)[0]
    default.name += ", default tolerance"
    print(f"\nl1 {l1:.3g}; tolerance {float(loose.tolerance):.2g}\n")
    contenders = [peer, *ours(functools.partial(_coded, loose, D, x), score), default]
    race(options, contenders, "objective", lambda score, peer: score <= peer)


def conv_image(options):
    """The convolutional lasso on SPORCO's 256×256 example, with its 36 filters of 12×12."""
    from sporco import signal, util
    from sporco.admm.cbpdn import ConvBPDN

    picture = util.ExampleImages().image("kodim23.png", scaled=True, gray=True, idxexp=np.s_[160:416, 60:316])
    x = signal.tikhonov_filter(picture, 10, 16)[1].astype(np.float32)
    filters = util.convdicts()["G:12x12x36"].astype(np.float32)

    def run_sporco(l1):
        settings = ConvBPDN.Options({"MaxMainIter": 200, "RelStopTol": 5e-3, "NoBndryCross": True})
        return np.moveaxis(ConvBPDN(filters, x, l1, settings, dimK=0).solve().squeeze(), 2, 0)[:, :-11, :-11]

    for l1 in (0.05, 0.05 / 3, 0.15):
        peer = "SPORCO", threaded(functools.partial(run_sporco, l1))
        _race_coders(options, peer, np.moveaxis(filters, 2, 0), x, l1, positive=False)


def conv_ecg(options):
    """The non-negative convolutional lasso on five minutes of ECG, with 8 of its windows of 256 as atoms."""
    from alphacsc.update_z_multi import update_z_multi

    x = ecg(options)[:FIVE_MINUTES]
    D = random_windows(x)

    def run_alphacsc(l1):
        arrays = x[None, None].astype(float), D[:, None].astype(float)
        return update_z_multi(*arrays, l1, solver="lgcd", solver_kwargs={"tol": 0.01})[0][0]

    for share in (0.1, 0.1 / 3, 0.3):
        l1 = share * float(jd.conv.max_l1(D, x, positive=True))
        _race_coders(options, ("alphacsc", threaded(functools.partial(run_alphacsc, l1))), D, x, l1, positive=True)


def _race_learners(options, peer, coder, start, X):
    """Each dictionary is scored by the objective of its optimal codes."""
    learner = jd.conv.Alternating(coder)

    def score(D):
        codes = jd.conv.encode(coder, D, X)
        return np.sum(np.square(X - codes.decode(D), dtype=float)) / 2 + coder.l1 * np.abs(codes).sum(dtype=float)

    def learn(steps):
        return jd.fit(learner, learner.init(start), X, key=KEY, steps=steps)[0].dictionary

    target = score(peer[1]())
    needed = next((steps for steps in range(1, 60) if score(learn(steps)) <= target), 60)
    print(f"jaxdict needs {needed} steps, and after 60 its objective is {score(learn(60)):.5g}\n")
    contenders = [Contender(*peer, score), *ours(functools.partial(learn, needed), score)]
    race(options, contenders, "objective", lambda score, peer: score <= peer)


def conv_learn_images(options):
    """Learning 64 filters of 8×8 from SPORCO's five-image example, to the objective of its 60 iterations."""
    from sporco import signal, util
    from sporco.dictlrn.cbpdndl import ConvBPDNDictLearn

    examples = util.ExampleImages(scaled=True, zoom=0.25, gray=True)
    corners = {"barbara": (10, 100), "kodim23": (0, 60), "monarch": (0, 160), "sail": (0, 210), "tulips": (0, 30)}
    pictures = [
        examples.image(f"{name}.png", idxexp=np.s_[top : top + 512, left : left + 512])
        for name, (top, left) in corners.items()
    ]
    X = signal.tikhonov_filter(np.dstack(pictures), 5, 16)[1].astype(np.float32)
    start = data.gaussian(0, 8, 8, 64)

    def run_sporco():
        settings = {"MaxMainIter": 60, "CBPDN": {"rho": 10.5, "NoBndryCross": True}, "CCMOD": {"rho": 10.0}}
        peer = ConvBPDNDictLearn(start, X, 0.2, ConvBPDNDictLearn.Options(settings, dmethod="cns"), dmethod="cns")
        return np.moveaxis(peer.solve().squeeze(), 2, 0)

    arrays = np.moveaxis(start, 2, 0), np.moveaxis(X, 2, 0)
    _race_learners(options, ("SPORCO", threaded(run_sporco)), jd.Lasso(0.2), *arrays)


class _Column(np.ndarray):
    """alphacsc 0.4.1 takes a row of one entry for a number, which NumPy no longer allows."""

    def __getitem__(self, row):
        return np.asarray(self)[row].item()


def conv_learn_ecg(options):
    """Learning 8 atoms of 256 from five minutes of ECG, to the objective of alphacsc's 10 iterations."""
    from unittest.mock import patch

    from alphacsc import learn_d_z_multi
    from alphacsc.utils import coordinate_descent

    x = ecg(options)[:FIVE_MINUTES]
    x /= x.std()  # alphacsc does, so this keeps its penalty and ours the same.
    start = random_windows(x)
    l1 = 0.1 * float(jd.conv.max_l1(start, x, positive=True))
    init_beta = coordinate_descent._init_beta

    def init_beta_with_numbers(x, z, D, constants, reg, norms, *others):
        *arrays, tolerance = init_beta(x, z, D, constants, reg, norms.view(_Column), *others)
        return *map(np.asarray, arrays), tolerance

    @patch.object(coordinate_descent, "_init_beta", init_beta_with_numbers)
    def run_alphacsc():
        settings = {"solver_z": "lgcd", "solver_z_kwargs": {"tol": 0.01}, "rank1": False, "lmbd_max": "fixed"}
        signals, atoms = x[None, None].astype(float), start[:, None].astype(float)
        return learn_d_z_multi(signals, 8, BEAT, n_iter=10, reg=l1, D_init=atoms, verbose=0, **settings)[2][:, 0]

    _race_learners(options, ("alphacsc", threaded(run_alphacsc)), jd.Lasso(l1, positive=True), start, x)


def _learned(seed, X, n_atoms, support, positive=True):
    """The manual's recipe, with every default."""
    key = jax.random.key(seed)
    start = jd.conv.sample_dictionary(key, X, n_atoms, support)
    learner = jd.conv.Alternating(jd.Lasso(0.1 * jd.conv.max_l1(start, X), positive=positive))
    return learner, jd.fit(learner, learner.init(start), X, key=key, steps=60)[0].dictionary


def conv_planted(options):
    """Finding 4 planted waveforms of 48 samples, with atoms of 64, in 20 signals of 20,000 of each kind."""
    times = np.arange(48)

    def bursts(rng):
        frequencies = np.array([[0.03], [0.07], [0.13], [0.22]]) * rng.uniform(0.9, 1.1, (4, 1))
        return np.sin(2 * np.pi * (frequencies * times + rng.random((4, 1))))

    kinds = {
        "white noise": lambda rng: rng.normal(size=(4, 48)),
        "smooth": lambda rng: scipy.ndimage.gaussian_filter1d(rng.normal(size=(4, 48)), 2) * np.hanning(48),
        "bursts": lambda rng: bursts(rng) * np.hanning(48),
        "decaying": lambda rng: bursts(rng) * np.exp(-times / 12),
    }
    rows = []
    for (kind, draw), positive in itertools.product(kinds.items(), (True, False)):
        worst = []
        for seed in range(100, 120):
            rng = np.random.default_rng(seed)
            truth = data.unit(draw(rng))
            shape = 4, 20_000 - 47
            codes = (
                (rng.random(shape) < 1 / 400) * rng.uniform(1, 2, shape) * rng.choice([1, 1 if positive else -1], shape)
            )
            x = sum(map(np.convolve, codes, truth)) + 0.05 * rng.normal(size=20_000)
            D = np.asarray(_learned(seed, x, 4, 64, positive)[1])
            worst.append(min(max(np.abs(np.correlate(atom, one, "full")).max() for atom in D) for one in truth))
        rows.append([kind, "positive" if positive else "signed", np.sum(np.array(worst) >= 0.98), f"{min(worst):.3f}"])
    print_table(["waveforms", "codes", "seeds of 20 with all four at cosine 0.98", "lowest cosine"], rows)


def _best_detection(D, events, beats):
    """The recall and precision of the best atom. An event finds a beat that is within 150 ms of its peak."""
    scores = [(0, 0)]
    for number in np.unique(events.atom):
        own = events[events.atom == number]
        own = own[own.amplitude > np.quantile(own.amplitude, 0.9) / 3]
        peaks = own.position + np.abs(D[number]).argmax()
        found = (np.abs(peaks[:, None] - beats) <= 54).any(0)
        scores.append((found.mean(), found.sum() / len(own)))
    return max(scores, key=min)


def conv_beats(options):
    """The beats of record 119, by atoms that are learned from its first five minutes with no labels."""
    record = np.load(options.file("mitdb_119.npz"))
    raw = record["signal"][:, 0] / record["units_per_mv"]
    x = raw - jd.conv.baseline(raw, BEAT)
    rows = []
    for n_atoms, distinct in [(2, False), (4, False), (8, False), (4, True), (8, True)]:
        scores = []
        for seed in range(100, 105):
            learner, D = _learned(seed, x[:FIVE_MINUTES], n_atoms, BEAT)
            if distinct:
                D = D[jd.conv.distinct_atoms(D, jd.conv.encode(learner.coder, D, x[:FIVE_MINUTES]))]
                learner = jd.conv.Alternating(learner.coder, upkeep=None)
                D = jd.fit(learner, learner.init(D), x[:FIVE_MINUTES], key=KEY, steps=10)[0].dictionary
            events = jd.conv.encode(learner.coder, D, x).events()
            beats = (record["beats"][record["labels"] == kind] for kind in "NV")
            scores.append(np.ravel([_best_detection(np.asarray(D), events, own) for own in beats]))
        rows.append([f"{n_atoms}{', then the distinct ones' * distinct}", *(f"{s:.3f}" for s in np.min(scores, 0))])
    print_table(["atoms; the worst of 5 seeds", "N recall", "N precision", "V recall", "V precision"], rows)


def conv_length(options):
    """Coding, and a step of learning, as the ECG grows."""
    whole = ecg(options)
    D = random_windows(whole[:FIVE_MINUTES])
    learner = jd.conv.Alternating(jd.Lasso(0.1 * jd.conv.max_l1(D, whole[:FIVE_MINUTES]), positive=True))
    rows = []
    for minutes in (2, 8, 30, 120):
        x = np.resize(whole, minutes * 60 * 360)
        runs = (
            functools.partial(_coded, learner.coder, D, x),
            functools.partial(learner.step, learner.init(D), x, key=KEY),
        )
        seconds = [np.median([timed(run)[0] for _ in range(options.repeats + 1)][1:]) for run in runs]
        rows.append([minutes, *(f"{1000 * time / minutes:.1f}" for time in seconds)])
    print_table(["minutes", "coding, ms a minute", "a step of learning, ms a minute"], rows)


def _whole_record(options):
    """30 minutes of ECG: 60 steps of learning 8 atoms of 256, then its events"""
    x = ecg(options)
    learner, D = _learned(0, x, 8, BEAT)
    return f"{len(jd.conv.encode(learner.coder, D, x).events())} events"


def _pictures(options):
    """a stream of 100 pictures of 720×480: 64 filters of 8×8"""
    crops = data.read_images(options.file("train400"))
    rng = np.random.default_rng(0)

    def picture():
        mosaic = np.block([[crops[number] for number in row] for row in rng.integers(len(crops), size=(3, 4))])
        return (mosaic[:480] - jd.conv.baseline(mosaic[:480], (8, 8))) / 255

    learner = jd.conv.Alternating(jd.Lasso(0.2))
    held_out = picture()
    start = learner.init(jd.conv.sample_dictionary(KEY, picture(), 64, (8, 8)))
    state, _ = jd.fit_stream(learner, start, (picture() for _ in range(options.size(100))), key=KEY)
    before, after = (learner.step(one, held_out, key=KEY)[1].loss for one in (start, state))
    return f"a further picture's objective falls from {before:.1f} to {after:.1f}"


def conv_memory(options):
    """Peak memory of convolutional learning from a long record, and from a stream of pictures."""
    report(options, _whole_record, _pictures)


BENCHMARKS = [
    conv_image,
    conv_ecg,
    conv_learn_images,
    conv_learn_ecg,
    conv_planted,
    conv_beats,
    conv_length,
    conv_memory,
]
