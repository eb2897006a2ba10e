"""The audit, the comparison of two models, and their pages."""

from kerascov.report.audit import audit
from kerascov.report.comparing import compare
from kerascov.report.comparison import Comparison
from kerascov.report.result import Audit

__all__ = ["Audit", "Comparison", "audit", "compare"]
