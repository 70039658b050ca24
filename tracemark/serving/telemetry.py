"""Tells the operator what the server does, in Prometheus metrics and in a log."""

import logging

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from tracemark.errors import TracemarkError
from tracemark.serving.failures import Failure, Refused
from tracemark.support.terminal import escaped

LOG = logging.getLogger("tracemark.serving")

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_REQUESTS = (1, 2, 4, 8, 16, 32, 64)
_LONGEST_LOGGED = 2000


class Telemetry:
    """One app's metrics. No label takes its value from a request, so callers cannot add to their number."""

    def __init__(self) -> None:
        self._shared, self._private = shared, private = CollectorRegistry(), CollectorRegistry()
        ProcessCollector(registry=shared)
        self._requests = Counter(
            "tracemark_requests", "Requests that have ended.", ["route", "model", "status"], registry=shared
        )
        self._seconds = Histogram(
            "tracemark_request_seconds", "The time to answer.", ["route", "model"], buckets=_SECONDS, registry=shared
        )
        self.queued = Gauge("tracemark_queued_requests", "Requests that wait or run.", registry=shared)
        self.batches = Histogram(
            "tracemark_batch_requests", "The requests in a batch.", ["model"], buckets=_REQUESTS, registry=shared
        )
        self.sequences = Gauge("tracemark_sequences", "Open sequences.", registry=shared)
        self.tokens = Counter("tracemark_tokens", "Tokens of prompts and of answers.", ["kind"], registry=shared)
        self.loads = Counter("tracemark_loads", "Attempts to load the artifact.", ["outcome"], registry=shared)
        self.loads.labels("failed")  # Prometheus sees no increase in a series that first appears as 1.
        self._lines = Counter(
            "tracemark_line_failures", "Failed requests by source line.", ["model", "file", "line"], registry=private
        )

    def exposition(self, for_operator: bool) -> bytes:
        """Return the metrics in Prometheus's text format. Only the operator gets those that name source files."""
        return generate_latest(self._shared) + (generate_latest(self._private) if for_operator else b"")

    def note_ended(self, route: str, model: str, status: int, seconds: float) -> None:
        self._requests.labels(route, model, status).inc()
        self._seconds.labels(route, model).observe(seconds)

    def note_failed(self, request_id: str, model: str, failure: Failure, error: Exception) -> None:
        """Log all that is known of a failure, and count it against its source line."""
        if at := failure.location:
            self._lines.labels(model, at.file_name, at.line).inc()
        LOG.log(
            logging.ERROR if failure.status >= 500 else logging.WARNING,
            "request %s failed with %d: %s",
            escaped(request_id),
            failure.status,
            one_line(error),
            exc_info=None if isinstance(error, TracemarkError | Refused) else error,
        )


def one_line(error: Exception) -> str:
    """Return an error's message for the log. It may quote a caller, who must not be able to forge an entry."""
    return escaped(". ".join(str(error)[:_LONGEST_LOGGED].splitlines()))
