"""Coverage criteria, and test prioritisation. Coverage describes a test suite; it is no robustness score."""

from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.measure.coverage.nlc import NLC
from kerascov._src.measure.coverage.prioritization import apfd, cam, ctm
from kerascov._src.measure.coverage.result import CoverageResult
from kerascov._src.measure.coverage.structural import KMNC, NBC, NC, SNAC, TKNC, TKNP
from kerascov._src.measure.coverage.surprise import DSC, LSC, MDSC
from kerascov._src.measure.coverage.tracker import Tracker, measure

__all__ = [
    "DSC",
    "KMNC",
    "LSC",
    "MDSC",
    "NBC",
    "NC",
    "NLC",
    "SNAC",
    "TKNC",
    "TKNP",
    "CoverageResult",
    "Criterion",
    "Tracker",
    "apfd",
    "cam",
    "ctm",
    "measure",
]
