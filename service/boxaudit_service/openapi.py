"""The OpenAPI document, generated from the schemas that the routes use."""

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


def document() -> dict[str, Any]:
    spec = APISpec("boxaudit", version("boxaudit"), "3.1.0", plugins=[MarshmallowPlugin()], security=[{"key": []}, {}])
    spec.components.security_scheme("key", {"type": "http", "scheme": "bearer"})
    for schema in (protocol.QuerySchema, schemas.InspectionSchema, protocol.ProblemSchema):
        spec.components.schema(schema.__name__.removesuffix("Schema"), schema=schema)

    form = _object(
        ["image", "annotations"],
        image={"type": "string", "format": "binary"},
        annotations={"type": "string", "description": "The list of annotations, as JSON."},
        name={"type": "string"},
        method={"type": "string", "enum": list(METHODS)},
        thresholds={"type": "string", "description": "The thresholds of the paper's methods, as JSON."},
    )
    batch = _object(["items"], items={"type": "array", "items": "Query", "minItems": 1, "maxItems": protocol.MAX_BATCH})
    results = _object(["results"], results={"type": "array", "items": {"oneOf": ["Inspection", "Problem"]}})
    inspect = _operation("Rank the likely label errors of one image.", "Inspection", *_PROBLEMS)
    inspect["requestBody"] = _body({"application/json": "Query", "multipart/form-data": form})
    inspect_batch = _operation("Inspect several images. A bad item fails alone.", results, *_PROBLEMS)
    inspect_batch["requestBody"] = _body({"application/json": batch})

    metrics = _operation("Prometheus metrics.", None, 401, 403)
    metrics["responses"]["200"]["content"] = {"text/plain": {"schema": {"type": "string"}}}

    spec.path("/v1/inspect", operations={"post": inspect})
    spec.path("/v1/inspect/batch", operations={"post": inspect_batch})
    for path, operation in {
        "/v1/model": _operation(
            "The model's classes and how well it detects each.", schemas.ModelInfoSchema, 401, 403, 503
        ),
        "/metrics": metrics,
        "/healthz": _operation("Whether the process is alive.", _object(["alive"], alive={"type": "boolean"})),
        "/readyz": _operation("Whether the model can answer.", _object(["ready"], ready={"type": "boolean"}), 503),
        "/openapi.json": _operation("This document.", {"type": "object"}),
    }.items():
        spec.path(path, operations={"get": operation})
    return spec.to_dict()


def _object(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": required, "properties": properties}


def _body(by_type: dict[str, Any]) -> dict[str, Any]:
    return {"required": True, "content": {kind: {"schema": schema} for kind, schema in by_type.items()}}


def _operation(summary: str, reply: Any, *problems: int) -> dict[str, Any]:
    responses = {"200": {"description": "OK", "content": {"application/json": {"schema": reply}}}}
    for status in problems:
        content = {"application/problem+json": {"schema": "Problem"}}
        responses[str(status)] = {"description": _PROBLEMS[status], "content": content}
    return {"summary": summary, "responses": responses}
