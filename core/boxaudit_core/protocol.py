"""What the service, the TorchServe handler and the client send each other: requests, their limits, and errors."""

import base64
import json
from itertools import islice
from typing import Any

from marshmallow import Schema, ValidationError, fields, pre_load, validate

from boxaudit_core import records
from boxaudit_core.errors import ImageError, ServiceError
from boxaudit_core.geometry import masks
from boxaudit_core.records import Inspection
from boxaudit_core.records.codec import read_inspection
from boxaudit_core.records.schemas import BoxField, IdField, RecordSchema, ThresholdsSchema, field_errors

MAX_LABELS = 10_000
MAX_BATCH = 64
MAX_BODY_BYTES = 128 * 2**20
# A short JSON value takes many times its length in memory once parsed, so a limit on bytes is not enough.
MAX_JSON_VALUES = 8_000_000
MAX_JSON_DEPTH = 32
MAX_ERRORS_SHOWN = 20
_STATUS_TITLES = {
    400: "Bad Request",
    401: "Unauthorized",
    403: "Forbidden",
    404: "Not Found",
    405: "Method Not Allowed",
    413: "Content Too Large",
    415: "Unsupported Media Type",
    422: "Unprocessable Content",
    500: "Internal Server Error",
    503: "Service Unavailable",
}


class ImageField(fields.Field[bytes]):
    """An image file: base64 or a data URL in JSON, or raw bytes from a multipart upload."""

    def _serialize(self, value: bytes | None, *_: Any, **__: Any) -> str | None:
        return None if value is None else base64.b64encode(value).decode()

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> bytes:
        if isinstance(value, bytes):
            return value
        try:
            encoded = value.partition(",")[2] if value.startswith("data:") else value
            return base64.b64decode("".join(encoded.split()), validate=True)
        except (AttributeError, ValueError) as error:
            raise ValidationError("Must be an image file in base64.") from error


class MaskField(fields.Field[str | None]):
    """A COCO segmentation: polygons or RLE in a request, and JSON text in a `Label`."""

    def _serialize(self, value: str | None, *_: Any, **__: Any) -> Any:
        return value and json.loads(value)

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> str | None:
        return masks.mask_text(value)


class AnnotationSchema(RecordSchema):
    record = records.Label
    id = IdField(required=True)
    category = fields.String(required=True)
    xyxy = BoxField(required=True)
    crowd = fields.Boolean(data_key="iscrowd")
    difficult = fields.Boolean()
    mask = MaskField(data_key="segmentation", allow_none=True, metadata={"description": "A crowd's, as in COCO."})


class QuerySchema(RecordSchema):
    record = records.Query
    image = ImageField(required=True, metadata={"type": "string", "format": "byte"})
    labels = fields.List(
        fields.Nested(AnnotationSchema), required=True, data_key="annotations", metadata={"maxItems": MAX_LABELS}
    )
    name = fields.String(validate=validate.Length(max=1024))
    method = fields.String(validate=validate.OneOf(records.METHODS))
    thresholds = fields.Nested(ThresholdsSchema)

    @pre_load
    def refuse_too_many(self, data: Any, **_: Any) -> Any:
        """Count the labels before any time is spent on validating them."""
        labels = data.get("annotations") if isinstance(data, dict) else None
        if isinstance(labels, list) and len(labels) > MAX_LABELS:
            raise ValidationError(f"At most {MAX_LABELS} for one image, got {len(labels)}.", "annotations")
        return data


class ProblemSchema(Schema):
    """An RFC 9457 problem document. `errors` maps each bad field to what is wrong with it."""

    type = fields.String(required=True)
    title = fields.String(required=True)
    status = fields.Integer(required=True)
    detail = fields.String(required=True)
    errors = fields.Dict(fields.String(), fields.String())


class BatchSchema(Schema):
    """A batch of queries. The caller validates each item separately, so that a bad one does not fail the others."""

    items = fields.List(fields.Raw(allow_none=True), required=True, validate=validate.Length(1, MAX_BATCH))


def problem(status: int, detail: str) -> dict[str, Any]:
    """Build an RFC 9457 problem document."""
    return {"type": "about:blank", "title": _STATUS_TITLES.get(status, "Error"), "status": status, "detail": detail}


def problem_with_fields(error: ValidationError | ImageError) -> dict[str, Any]:
    """Build a 422 problem document that names the bad fields of a request."""
    all_errors = {"image": str(error)} if isinstance(error, ImageError) else field_errors(error)
    errors = dict(islice(all_errors.items(), MAX_ERRORS_SHOWN))
    detail = " ".join(f"{field}: {message}" for field, message in errors.items())
    return {**problem(422, detail), "errors": errors}


def parse_json(text: str | bytes, field: str) -> Any:
    """Parse untrusted JSON. Raise a ValidationError about `field` if it is invalid, too large or too deep."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    # Every value inside a list or an object follows one of these characters, so this bounds them without parsing.
    max_values = data.count(b",") + data.count(b"[") + data.count(b"{")
    if max_values > MAX_JSON_VALUES:
        raise ValidationError(f"More than {MAX_JSON_VALUES:,} values.", field)

    too_deep = ValidationError(f"Nested more than {MAX_JSON_DEPTH} deep.", field)
    try:
        document = json.loads(text)
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise ValidationError(f"Not valid JSON: {error}.", field) from error
    if _is_too_deep(document):
        raise too_deep
    return document


def _is_too_deep(document: Any) -> bool:
    """Whether lists and objects are nested more than MAX_JSON_DEPTH deep. The search is breadth first."""
    level = [document]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [value for value in level if type(value) in (dict, list)]
        if not containers:
            return False
        level = []
        for container in containers:
            level.extend(container.values() if type(container) is dict else container)
    return True


def inspection_or_error(reply: Any) -> Inspection | ImageError | ServiceError:
    """Decode the reply to one query. A problem document is returned as an exception, not raised."""
    if "proposals" in reply:
        return read_inspection(reply)
    bad_fields = list(reply.get("errors", {}))
    if bad_fields == ["image"]:
        return ImageError(reply["errors"]["image"])
    return ServiceError(str(reply.get("detail", reply)), reply.get("status"))
