"""The routes: decode a request, ask the backend, encode its answer."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from flask import Flask, Response, request
from marshmallow import ValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from werkzeug.exceptions import HTTPException, ServiceUnavailable, UnsupportedMediaType

from boxaudit_core import images, protocol
from boxaudit_core.errors import BoxauditError, ImageError, ServiceError
from boxaudit_core.records import Backend, Inspection, Query, codec, schemas
from boxaudit_service.access import Access
from boxaudit_service.logs import record_requests
from boxaudit_service.metrics import Metrics
from boxaudit_service.openapi import openapi_document
from boxaudit_service.queueing import Lane

RETRY_SECONDS = 1


def create_app(backend: Backend, access: Access, queue: int, batch_queue: int) -> Flask:
    """`queue` and `batch_queue` are how many single and batch requests the service holds at once."""
    app = Flask(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=protocol.MAX_BODY_BYTES, MAX_FORM_MEMORY_SIZE=protocol.MAX_BODY_BYTES)
    metrics = Metrics()
    record_requests(app, metrics)
    access.guard(app)

    single_lane = Lane("single", queue, backend, metrics)
    batch_lane = Lane("batch", batch_queue, backend, metrics)
    _add_inspection_routes(app, backend, single_lane, batch_lane)
    _add_status_routes(app, backend, metrics)
    _add_error_handlers(app)
    return app


def _add_inspection_routes(app: Flask, backend: Backend, single_lane: Lane, batch_lane: Lane) -> None:
    @cache
    def needs_images() -> bool:
        return backend.model().needs_images

    # A TorchServe that the user runs may not have started yet. The first request then asks again.
    with suppress(ServiceError):
        needs_images()

    @app.post("/v1/inspect")
    def inspect() -> Response:
        with single_lane.reserve(request.content_length or 0):
            body = _form_body() if request.mimetype == "multipart/form-data" else _json_body()
            (reply,) = _answer([body], single_lane, needs_images)
            return _respond(reply)

    @app.post("/v1/inspect/batch")
    def inspect_batch() -> Response:
        with batch_lane.reserve(request.content_length or 0):
            batch = protocol.BatchSchema().load(_json_body())
            replies = _answer(batch["items"], batch_lane, needs_images)
            return _respond({"results": replies})


def _add_status_routes(app: Flask, backend: Backend, metrics: Metrics) -> None:
    openapi = openapi_document()

    @app.get("/v1/model")
    def model() -> Response:
        return _respond(schemas.ModelInfoSchema().dump(backend.model()))

    @app.get("/healthz")
    def health() -> Response:
        return _respond({"alive": True})

    @app.get("/readyz")
    def readiness() -> Response:
        if not backend.ready():
            raise ServiceUnavailable("The model is not loaded.")
        return _respond({"ready": True})

    @app.get("/metrics")
    def prometheus_metrics() -> Response:
        return Response(generate_latest(metrics.registry), content_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json")
    def specification() -> Response:
        return _respond(openapi)


def _add_error_handlers(app: Flask) -> None:
    """Answer every error with a problem document (RFC 9457)."""

    @app.errorhandler(ValidationError)
    @app.errorhandler(ServiceError)
    def request_error(error: ValidationError | ServiceError) -> Response:
        return _respond(_encode(error))

    @app.errorhandler(HTTPException)
    def http_error(error: HTTPException) -> Response:
        response = _respond(protocol.problem(error.code or 500, error.description or ""))
        for name, value in error.get_headers():
            if name != "Content-Type":
                response.headers.add(name, value)
        return response


def _json_body() -> Any:
    if not request.is_json:
        raise UnsupportedMediaType("Content-Type must be application/json, or multipart/form-data for one image.")
    return protocol.parse_json(request.get_data(), "body")


def _form_body() -> dict[str, Any]:
    """Turn a multipart form into the fields that a JSON body has."""
    body: dict[str, Any] = request.form.to_dict()
    for part in ("image", "annotations"):
        if part in request.files:
            body[part] = request.files[part].read()
    for part in ("annotations", "thresholds"):
        if part in body:
            body[part] = protocol.parse_json(body[part], part)
    if "image" in request.files:
        body.setdefault("name", request.files["image"].filename or "")
    return body


def _answer(bodies: Sequence[Any], lane: Lane, needs_images: Callable[[], bool]) -> list[dict[str, Any]]:
    """Return an inspection or a problem document for each body, in order. A bad body does not affect the others."""
    decoded = [_decode(body, needs_images) for body in bodies]
    queries = [item for item in decoded if isinstance(item, Query)]
    results = iter(lane.inspect(queries))
    replies = []
    for item in decoded:
        result = next(results) if isinstance(item, Query) else item
        replies.append(_encode(result))
    return replies


def _decode(body: Any, needs_images: Callable[[], bool]) -> Query | ValidationError | ImageError:
    try:
        query = protocol.QuerySchema().load(body)
        if needs_images():
            # This refuses an image that is too large before it waits in the queue.
            images.read_header(query.image)
    except (ValidationError, ImageError) as error:
        return error
    return query


def _encode(result: Inspection | BoxauditError | ValidationError) -> dict[str, Any]:
    if isinstance(result, Inspection):
        return codec.write_inspection(result)
    if isinstance(result, ValidationError | ImageError):
        return protocol.problem_with_fields(result)
    if isinstance(result, ServiceError) and result.status == 500:
        return protocol.problem(500, str(result))
    return protocol.problem(503, str(result))


def _respond(body: dict[str, Any]) -> Response:
    # Only a problem document has a status.
    status = body.get("status", 200)
    mimetype = "application/json" if status == 200 else "application/problem+json"
    headers = {"X-Content-Type-Options": "nosniff"}
    if status == 503:
        headers["Retry-After"] = str(RETRY_SECONDS)
    return Response(json.dumps(body), status=status, headers=headers, mimetype=mimetype)
