"""Coverage criteria, and test prioritisation. Coverage describes a test suite; it is no robustness score."""

from kerascov._src.measure.coverage.criteria import DSC, KMNC, LSC, MDSC, NBC, NC, NLC, SNAC, TKNC, TKNP
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.measure.coverage.prioritization import apfd, cam, ctm
from kerascov._src.measure.coverage.tracker import CoverageResult, Tracker, measure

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
