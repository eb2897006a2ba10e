"""Coverage criteria, and test prioritisation. Coverage describes a test suite; it is no robustness score."""

from kerascov.coverage.criterion import Criterion
from kerascov.coverage.nlc import NLC
from kerascov.coverage.prioritization import apfd, cam, ctm
from kerascov.coverage.result import CoverageResult
from kerascov.coverage.structural import KMNC, NBC, NC, SNAC, TKNC, TKNP
from kerascov.coverage.surprise import DSC, LSC, MDSC
from kerascov.coverage.tracker import Tracker, measure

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
