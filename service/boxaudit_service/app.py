"""The routes: decode a request, ask the backend, encode its answer."""

import json
from collections.abc import Sequence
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
from boxaudit_service.openapi import document
from boxaudit_service.queueing import Lane

RETRY_SECONDS = 1


def create_app(backend: Backend, access: Access, queue: int, batch_queue: int) -> Flask:
    """`queue` and `batch_queue` are how many requests of each kind it holds at once."""
    app, metrics, openapi = Flask(__name__, static_folder=None), Metrics(), document()
    app.config.update(MAX_CONTENT_LENGTH=protocol.MAX_BODY_BYTES, MAX_FORM_MEMORY_SIZE=protocol.MAX_BODY_BYTES)
    record_requests(app, metrics)
    access.guard(app)
    singles, batches = Lane("single", queue, backend, metrics), Lane("batch", batch_queue, backend, metrics)
    needs_images = cache(lambda: backend.model().needs_images)
    # A TorchServe that is not ours may be still to start.
    with suppress(ServiceError):
        needs_images()

    def decoded(body: Any) -> Query | ValidationError | ImageError:
        """An image that is too large is refused by its header, without a wait in the queue."""
        try:
            query = protocol.QuerySchema().load(body)
            if needs_images():
                images.read_header(query.image)
        except (ValidationError, ImageError) as error:
            return error
        return query

    def answered(lane: Lane, bodies: Sequence[Any]) -> list[dict[str, Any]]:
        items = [decoded(body) for body in bodies]
        answers = iter(lane.inspect([item for item in items if isinstance(item, Query)]))
        return [_encoded(next(answers) if isinstance(item, Query) else item) for item in items]

    @app.post("/v1/inspect")
    def inspect() -> Response:
        with singles.place(request.content_length or 0):
            body = _form_body() if request.mimetype == "multipart/form-data" else _json_body()
            return _respond(*answered(singles, [body]))

    @app.post("/v1/inspect/batch")
    def inspect_batch() -> Response:
        with batches.place(request.content_length or 0):
            return _respond({"results": answered(batches, protocol.BatchSchema().load(_json_body())["items"])})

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
    def measurements() -> Response:
        return Response(generate_latest(metrics.registry), content_type=CONTENT_TYPE_LATEST)

    @app.get("/openapi.json")
    def specification() -> Response:
        return _respond(openapi)

    @app.errorhandler(ValidationError)
    @app.errorhandler(ServiceError)
    def refused(error: ValidationError | ServiceError) -> Response:
        return _respond(_encoded(error))

    @app.errorhandler(HTTPException)
    def http_error(error: HTTPException) -> Response:
        response = _respond(protocol.problem(error.code or 500, error.description or ""))
        response.headers.extend([header for header in error.get_headers() if header[0] != "Content-Type"])
        return response

    return app


def _json_body() -> Any:
    if not request.is_json:
        raise UnsupportedMediaType("Content-Type must be application/json, or multipart/form-data for one image.")
    return protocol.parse_json(request.get_data(), "body")


def _form_body() -> dict[str, Any]:
    body: dict[str, Any] = request.form.to_dict()
    body |= {part: request.files[part].read() for part in ("image", "annotations") if part in request.files}
    body |= {part: protocol.parse_json(body[part], part) for part in ("annotations", "thresholds") if part in body}
    if "image" in request.files:
        body.setdefault("name", request.files["image"].filename or "")
    return body


def _encoded(result: Inspection | BoxauditError | ValidationError) -> dict[str, Any]:
    if isinstance(result, Inspection):
        return codec.write_inspection(result)
    if isinstance(result, ValidationError | ImageError):
        return protocol.problem_with_fields(result)
    return protocol.problem(500 if isinstance(result, ServiceError) and result.status == 500 else 503, str(result))


def _respond(body: dict[str, Any]) -> Response:
    status = body.get("status", 200)
    kind = "application/json" if status == 200 else "application/problem+json"
    headers = {"X-Content-Type-Options": "nosniff"} | ({"Retry-After": str(RETRY_SECONDS)} if status == 503 else {})
    return Response(json.dumps(body), status, headers, kind)
