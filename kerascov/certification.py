"""Proofs that no change within a threat can break an input."""

from kerascov._src.search.certification.certify import Certificate, certify
from kerascov._src.search.certification.rules import register_rule

__all__ = ["Certificate", "certify", "register_rule"]
