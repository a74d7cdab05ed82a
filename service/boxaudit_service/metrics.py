"""Prometheus metrics, all kept in the service's one process. A TorchServe worker sends its figures with each reply."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from boxaudit_core.records import ERROR_TYPES, Inspection

# Replies also carry a long tail of unlikely proposals, which would drown the count.
COUNTED_FROM = 0.5
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("boxaudit_requests", "Requests answered.", ["route", "status"], registry=own)
        self.request_seconds = Histogram(
            "boxaudit_request_seconds",
            "From a request's last byte to its reply.",
            ["route"],
            registry=own,
            buckets=_SECONDS,
        )
        self.stage_seconds = Histogram(
            "boxaudit_stage_seconds", "An image's time in each stage.", ["stage"], registry=own, buckets=_SECONDS
        )
        self.queue_depth = Gauge("boxaudit_queue_depth", "Requests waiting or being answered.", ["lane"], registry=own)
        self._lookups = Counter("boxaudit_cache_lookups", "Images sought among the recent.", ["result"], registry=own)
        self._proposals = Counter("boxaudit_proposals", f"Proposals from {COUNTED_FROM}.", ["type"], registry=own)
        for type in ERROR_TYPES:
            self._proposals.labels(type)

    def count(self, inspection: Inspection) -> None:
        for stage, seconds in inspection.seconds.items():
            self.stage_seconds.labels(stage).observe(seconds)
        self._lookups.labels("miss" if "features" in inspection.seconds else "hit").inc()
        for proposal in inspection.proposals:
            if proposal.score >= COUNTED_FROM:
                self._proposals.labels(proposal.type).inc()
