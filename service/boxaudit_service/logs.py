"""A line of JSON for each request. It holds no key, no query string and nothing from the body."""

import json
import logging
import re
import sys
import time
import uuid
from datetime import UTC, datetime

from flask import Flask, Response, g, has_request_context, request

from boxaudit_service.metrics import Metrics

_PROBES = ("/healthz", "/readyz", "/metrics")
logger = logging.getLogger(__name__)


def log_as_json() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Json())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger.setLevel(logging.INFO)


def record_requests(app: Flask, metrics: Metrics) -> None:
    @app.before_request
    def begin() -> None:
        given = request.headers.get("X-Request-ID", "")
        g.id, g.started = (
            given if re.fullmatch(r"[\w.-]{1,64}", given, re.ASCII) else uuid.uuid4().hex,
            time.perf_counter(),
        )

    @app.after_request
    def end(response: Response) -> Response:
        # The route, not the path, which a caller could vary without end.
        route, seconds = request.url_rule.rule if request.url_rule else "other", time.perf_counter() - g.started
        metrics.requests.labels(route, response.status_code).inc()
        metrics.request_seconds.labels(route).observe(seconds)
        if route not in _PROBES or response.status_code != 200:
            facts = {"method": request.method, "route": route, "status": response.status_code}
            logger.info("request", extra={"facts": facts | {"ms": round(1000 * seconds, 1)}})
        response.headers["X-Request-ID"] = g.id
        return response


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": super().format(record),
            "request_id": g.get("id") if has_request_context() else None,
        }
        return json.dumps(line | getattr(record, "facts", {}))
