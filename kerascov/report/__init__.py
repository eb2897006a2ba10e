"""The audit, and its page."""

from kerascov.report.auditing import audit
from kerascov.report.result import Audit

__all__ = ["Audit", "audit"]
