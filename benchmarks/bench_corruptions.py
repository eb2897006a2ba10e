"""Making corrupted images, beside imagecorruptions-imaug, on the kinds that both have at all five severities."""

import imagecorruptions
import numpy as np

import kerascov as kc
from benchmarks import shared
from benchmarks.common import race, report
from kerascov._src import backend

PEER_NAMES = {"jpeg": "jpeg_compression", "elastic": "elastic_transform"}
NAMES = [name for name in kc.threats.Corruptions.NAMES if name != "darkness"]


def measure(pixels: np.ndarray, for_peer: int) -> None:
    """The peer takes one image at a time, so a few of the images show its speed."""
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


def main() -> None:
    measure(np.rint(shared.CIFAR_SPACE.to_pixels(shared.cifar10(n=256)[0])).astype(np.uint8), 32)
    measure(shared.photos(224)[0][:16].astype(np.uint8), 2)
