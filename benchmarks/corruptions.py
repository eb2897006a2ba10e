"""Making corrupted images, and sweeping over them."""

import numpy as np

import kerascov as kc
from benchmarks import shared
from benchmarks.common import peak_bytes, race, report
from kerascov._src import backend

PEER_NAMES = {"jpeg": "jpeg_compression", "elastic": "elastic_transform"}
NAMES = [name for name in kc.threats.Corruptions.NAMES if name != "darkness"]


def measure(pixels: np.ndarray, for_peer: int) -> None:
    """The peer takes one image at a time, so a few of the images show its speed."""
    import imagecorruptions

    threat, x = kc.threats.Corruptions(NAMES), pixels / np.float32(255)
    make = backend.compile(lambda given, _: threat.apply(*given))

    def ours() -> None:
        for position in range(len(threat.variations)):
            make((x, np.full(len(x), position, "int32")))

    def peer() -> None:
        for kind, severity in threat.variations:
            for image in pixels[:for_peer]:
                imagecorruptions.corrupt(image, severity, PEER_NAMES.get(kind, kind))

    seconds = race({"ours": ours, "peer": peer}, rounds=3)
    own, theirs = (len(threat.variations) * n / seconds[side] for side, n in (("ours", len(x)), ("peer", for_peer)))
    note = f"{own:,.0f} images a second against {theirs:,.0f}"
    report(f"Corrupting {x.shape[1]}-pixel images: speed over the peer", own / theirs, at_least=10, note=note)


def bench_corruptions() -> None:
    """Making corrupted images, beside imagecorruptions-imaug, on the kinds that both have at all five severities."""

    measure(np.rint(shared.CIFAR_SPACE.to_pixels(shared.cifar10(n=256)[0])).astype(np.uint8), 32)
    measure(shared.photos(224)[0][:16].astype(np.uint8), 2)


BATCH, INPUTS, DIGITS = 64, 64, 250


def memory() -> None:
    """First, since a peak never falls. LeNet and one kind keep the run short, and both sides fill the read buffer."""
    model = kc.load_model(shared.DATA / "models" / "cifar10_lenet_onepixel.h5")
    (x, y), threat, peaks = (
        shared.cifar10(n=500),
        kc.threats.Corruptions("gaussian_noise", 3, space=shared.CIFAR_SPACE),
        [],
    )
    for repeats in (20, 200):
        kc.sweep(model, ((x, y) for _ in range(repeats)), threat=threat)
        peaks.append(peak_bytes())
    note = f"{peaks[0] / 1e9:.2f} GB, then {peaks[1] / 1e9:.2f} GB"
    report("Peak memory of a sweep at 100,000 / 10,000 inputs", peaks[1] / peaks[0], at_most=1.05, note=note)


def speed() -> None:
    model, (x, y) = shared.resnet20(), shared.cifar10(n=INPUTS)
    threat = kc.threats.Corruptions(space=shared.CIFAR_SPACE)
    forward = backend.compile(lambda images, _: model(images), model, key="bare")
    seconds = race(
        {
            "sweep": lambda: kc.sweep(model, x, y, threat, batch_size=BATCH),
            "bare": lambda: [forward(x) for _ in range(1 + len(threat.variations))],
        },
        rounds=3,
    )
    note = f"{seconds['sweep']:.1f} s"
    report("ResNet-20: sweep / bare forward passes", seconds["sweep"] / seconds["bare"], at_most=1.3, note=note)


def early_exits() -> None:
    model, (x, y), threat = shared.deepxplore_lenet(), shared.mnist(n=DIGITS), kc.threats.Spatial()
    full, early = kc.sweep(model, x, y, threat), kc.evaluate(model, x, y, threat)
    if not np.isclose(full.robust_accuracy, early.robust_accuracy):
        raise SystemExit(f"The full grid gives {full.robust_accuracy:.1%}, and evaluate {early.robust_accuracy:.1%}.")
    share, note = early.cost.passes / full.cost.passes, f"both give {full.robust_accuracy:.1%}"
    report("LeNet-5 under Spatial: passes of evaluate / those of the full grid", share, at_most=0.5, note=note)


def bench_sweep() -> None:
    """A sweep of corruptions beside the bare forward passes, its memory, and what early exits save under `Spatial`."""
    memory()
    speed()
    early_exits()
