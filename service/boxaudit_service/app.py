"""The routes: decode a request, ask the backend, encode its answer."""

import json
from typing import Any

from flask import Flask, Response, request
from marshmallow import ValidationError
from werkzeug.exceptions import HTTPException, ServiceUnavailable, UnsupportedMediaType

from boxaudit_core import quick, schemas
from boxaudit_core.errors import BoxauditError, ImageError, ServiceError
from boxaudit_core.records import Backend, Inspection, Query
from boxaudit_service.openapi import document


def create_app(backend: Backend) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config.update(MAX_CONTENT_LENGTH=schemas.MAX_BODY_BYTES, MAX_FORM_MEMORY_SIZE=schemas.MAX_BODY_BYTES)
    openapi = document()

    @app.post("/v1/inspect")
    def inspect() -> Response:
        body = _form_body() if request.mimetype == "multipart/form-data" else _json_body()
        (result,) = backend.inspect_batch([schemas.QuerySchema().load(body)])
        return _respond(_encoded(result))

    @app.post("/v1/inspect/batch")
    def inspect_batch() -> Response:
        items = [_query_or_error(item) for item in schemas.BatchSchema().load(_json_body())["items"]]
        answers = iter(backend.inspect_batch([item for item in items if isinstance(item, Query)]))
        return _respond({"results": [_encoded(next(answers) if isinstance(item, Query) else item) for item in items]})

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

    @app.get("/openapi.json")
    def specification() -> Response:
        return _respond(openapi)

    @app.errorhandler(ValidationError)
    @app.errorhandler(ServiceError)
    def refused(error: ValidationError | ServiceError) -> Response:
        return _respond(_encoded(error))

    @app.errorhandler(HTTPException)
    def http_error(error: HTTPException) -> Response:
        response = _respond(schemas.problem(error.code or 500, error.name, error.description or ""))
        response.headers.extend([header for header in error.get_headers() if header[0] != "Content-Type"])
        return response

    return app


def _json_body() -> Any:
    if not request.is_json:
        raise UnsupportedMediaType("Content-Type must be application/json, or multipart/form-data for one image.")
    return schemas.parse_json(request.get_data(), "body")


def _form_body() -> dict[str, Any]:
    body: dict[str, Any] = request.form.to_dict()
    body |= {part: request.files[part].read() for part in ("image", "annotations") if part in request.files}
    body |= {part: schemas.parse_json(body[part], part) for part in ("annotations", "thresholds") if part in body}
    if "image" in request.files:
        body.setdefault("name", request.files["image"].filename or "")
    return body


def _query_or_error(item: Any) -> Query | ValidationError:
    try:
        return schemas.QuerySchema().load(item)
    except ValidationError as error:
        return error


def _encoded(result: Inspection | BoxauditError | ValidationError) -> dict[str, Any]:
    if isinstance(result, Inspection):
        return quick.write_inspection(result)
    if isinstance(result, ValidationError | ImageError):
        return schemas.problem_with_fields(result)
    return schemas.problem(503, "Service Unavailable", str(result))


def _respond(body: dict[str, Any]) -> Response:
    status = body.get("status", 200)
    kind = "application/json" if status == 200 else "application/problem+json"
    return Response(json.dumps(body), status, {"X-Content-Type-Options": "nosniff"}, kind)
