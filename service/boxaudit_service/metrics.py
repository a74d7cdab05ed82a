"""Prometheus metrics, all kept in the service's one process. A TorchServe worker sends its figures with each reply."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from boxaudit_core.records import ERROR_TYPES, Inspection

# Replies also carry a long tail of unlikely proposals, which would dominate the count.
MIN_COUNTED_SCORE = 0.5
_BUCKET_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.registry = registry
        self.requests = Counter("boxaudit_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.request_seconds = Histogram(
            "boxaudit_request_seconds",
            "From a request's last byte to its reply.",
            ["route"],
            registry=registry,
            buckets=_BUCKET_SECONDS,
        )
        self.stage_seconds = Histogram(
            "boxaudit_stage_seconds",
            "An image's time in each stage.",
            ["stage"],
            registry=registry,
            buckets=_BUCKET_SECONDS,
        )
        self.queue_depth = Gauge(
            "boxaudit_queue_depth", "Requests waiting or being answered.", ["lane"], registry=registry
        )
        self._cache_lookups = Counter(
            "boxaudit_cache_lookups", "Lookups in the cache of recent images.", ["result"], registry=registry
        )
        self._proposals = Counter(
            "boxaudit_proposals", f"Proposals that score {MIN_COUNTED_SCORE} or more.", ["type"], registry=registry
        )
        # Naming a series makes it appear, at zero, before its first proposal.
        for error_type in ERROR_TYPES:
            self._proposals.labels(error_type)

    def record(self, inspection: Inspection) -> None:
        for stage, seconds in inspection.seconds.items():
            self.stage_seconds.labels(stage).observe(seconds)
        # Features are computed only for an image that is not in the cache.
        lookup = "miss" if "features" in inspection.seconds else "hit"
        self._cache_lookups.labels(lookup).inc()
        for proposal in inspection.proposals:
            if proposal.score >= MIN_COUNTED_SCORE:
                self._proposals.labels(proposal.type).inc()
