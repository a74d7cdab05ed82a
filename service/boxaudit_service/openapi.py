"""The OpenAPI document, generated from the schemas that the routes use."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from apispec import APISpec
from apispec.ext.marshmallow import MarshmallowPlugin

from boxaudit_core import protocol
from boxaudit_core.records import METHODS, schemas

_PROBLEMS = {
    400: "The form cannot be parsed.",
    401: "The API key is missing or wrong.",
    403: "The service has no key, and the request comes from another site.",
    413: "The body is over the limit.",
    415: "The body is of the wrong content type.",
    422: "A field is wrong; `errors` names it.",
    503: "The queue is full, or the model cannot answer now. Retry-After says when to try again.",
}


def openapi_document() -> dict[str, Any]:
    # The empty entry makes the key optional, since a service may run without one.
    security: list[dict[str, list[str]]] = [{"key": []}, {}]
    spec = APISpec("boxaudit", version("boxaudit"), "3.1.0", plugins=[MarshmallowPlugin()], security=security)
    spec.components.security_scheme("key", {"type": "http", "scheme": "bearer"})
    # Below, "Query", "Inspection" and "Problem" refer to these.
    for schema in (protocol.QuerySchema, schemas.InspectionSchema, protocol.ProblemSchema):
        spec.components.schema(schema.__name__.removesuffix("Schema"), schema=schema)

    spec.path("/v1/inspect", operations={"post": _inspect_operation()})
    spec.path("/v1/inspect/batch", operations={"post": _batch_operation()})
    for path, operation in _status_operations().items():
        spec.path(path, operations={"get": operation})
    return spec.to_dict()


def _inspect_operation() -> dict[str, Any]:
    form = _object_schema(
        required=["image", "annotations"],
        image={"type": "string", "format": "binary"},
        annotations={"type": "string", "description": "The list of annotations, as JSON."},
        name={"type": "string"},
        method={"type": "string", "enum": list(METHODS)},
        thresholds={"type": "string", "description": "The thresholds of the paper's methods, as JSON."},
    )
    operation = _operation("Rank the likely label errors of one image.", "Inspection", problems=_PROBLEMS)
    operation["requestBody"] = _request_body({"application/json": "Query", "multipart/form-data": form})
    return operation


def _batch_operation() -> dict[str, Any]:
    batch = _object_schema(
        required=["items"],
        items={"type": "array", "items": "Query", "minItems": 1, "maxItems": protocol.MAX_BATCH},
    )
    reply = _object_schema(
        required=["results"],
        results={"type": "array", "items": {"oneOf": ["Inspection", "Problem"]}},
    )
    operation = _operation("Inspect several images. A bad item fails alone.", reply, problems=_PROBLEMS)
    operation["requestBody"] = _request_body({"application/json": batch})
    return operation


def _status_operations() -> dict[str, dict[str, Any]]:
    """The GET operations, by path."""
    model = _operation(
        "The model's classes and how well it detects each.", schemas.ModelInfoSchema, problems=[401, 403, 503]
    )
    metrics = _operation("Prometheus metrics.", {"type": "string"}, problems=[401, 403], content_type="text/plain")
    alive = _object_schema(required=["alive"], alive={"type": "boolean"})
    ready = _object_schema(required=["ready"], ready={"type": "boolean"})
    return {
        "/v1/model": model,
        "/metrics": metrics,
        "/healthz": _operation("Whether the process is alive.", alive),
        "/readyz": _operation("Whether the model can answer.", ready, problems=[503]),
        "/openapi.json": _operation("This document.", {"type": "object"}),
    }


def _object_schema(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": required, "properties": properties}


def _request_body(schema_by_content_type: dict[str, Any]) -> dict[str, Any]:
    content = {content_type: {"schema": schema} for content_type, schema in schema_by_content_type.items()}
    return {"required": True, "content": content}


def _operation(
    summary: str, reply_schema: Any, problems: Iterable[int] = (), content_type: str = "application/json"
) -> dict[str, Any]:
    """`problems` are the error statuses that the operation can return."""
    responses = {"200": {"description": "OK", "content": {content_type: {"schema": reply_schema}}}}
    for status in problems:
        content = {"application/problem+json": {"schema": "Problem"}}
        responses[str(status)] = {"description": _PROBLEMS[status], "content": content}
    return {"summary": summary, "responses": responses}
