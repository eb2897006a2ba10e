"""Proofs that no change within a threat can break an input."""

from kerascov.certification.certify import Certificate, certify
from kerascov.certification.rules import register_rule

__all__ = ["Certificate", "certify", "register_rule"]
