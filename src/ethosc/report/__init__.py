"""What people see: a compile's figures as typed data, as text and as a page. Imports no torch."""

from ethosc.report import html
from ethosc.report.documents import Report, Validation

__all__ = ["Report", "Validation", "html"]
