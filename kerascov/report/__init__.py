"""The audit, and its page."""

from kerascov.report.audit import audit
from kerascov.report.result import Audit

__all__ = ["Audit", "audit"]
