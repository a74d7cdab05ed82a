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

# Monitoring polls these, so they are logged only when they fail.
_PROBES = ("/healthz", "/readyz", "/metrics")
_VALID_REQUEST_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
logger = logging.getLogger(__name__)


def log_as_json() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logger.setLevel(logging.INFO)


def record_requests(app: Flask, metrics: Metrics) -> None:
    """Give each request an id, time it, count it and log it."""

    @app.before_request
    def begin() -> None:
        request_id = request.headers.get("X-Request-ID", "")
        if not _VALID_REQUEST_ID.fullmatch(request_id):
            request_id = uuid.uuid4().hex
        g.request_id = request_id
        g.start_time = time.perf_counter()

    @app.after_request
    def end(response: Response) -> Response:
        seconds = time.perf_counter() - g.start_time
        # Metrics are labelled by route, because a caller could create any number of different paths.
        route = request.url_rule.rule if request.url_rule else "other"
        metrics.requests.labels(route, response.status_code).inc()
        metrics.request_seconds.labels(route).observe(seconds)
        if route not in _PROBES or response.status_code != 200:
            fields = {
                "method": request.method,
                "route": route,
                "status": response.status_code,
                "ms": round(1000 * seconds, 1),
            }
            logger.info("request", extra={"fields": fields})
        response.headers["X-Request-ID"] = g.request_id
        return response


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": super().format(record),
            "request_id": g.get("request_id") if has_request_context() else None,
        }
        return json.dumps(line | getattr(record, "fields", {}))
