"""One offline page with an artifact's source and ops side by side."""

from tracemark.debugging.reporting.writing import Report, report

__all__ = ["Report", "report"]
