"""What the service, the TorchServe handler and the client send each other: requests, their limits, and errors."""

import base64
import json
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
# A small value takes many times its bytes once it is parsed, so the limit on bytes is not enough.
MAX_JSON_DEPTH, MAX_JSON_VALUES = 32, 8_000_000
MAX_ERRORS_SHOWN = 20
_TITLES = {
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
    """Base64 in JSON; bytes as they are from a multipart upload."""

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
        if isinstance(data, dict) and isinstance(labels := data.get("annotations"), list) and len(labels) > MAX_LABELS:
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
    """Items are validated one by one, so that a bad one fails alone."""

    items = fields.List(fields.Raw(allow_none=True), required=True, validate=validate.Length(1, MAX_BATCH))


def problem(status: int, detail: str) -> dict[str, Any]:
    return {"type": "about:blank", "title": _TITLES.get(status, "Error"), "status": status, "detail": detail}


def problem_with_fields(error: ValidationError | ImageError) -> dict[str, Any]:
    errors = {"image": str(error)} if isinstance(error, ImageError) else field_errors(error)
    errors = dict(list(errors.items())[:MAX_ERRORS_SHOWN])
    detail = " ".join(f"{field}: {message}" for field, message in errors.items())
    return {**problem(422, detail), "errors": errors}


def parse_json(text: str | bytes, field: str) -> Any:
    too_deep = ValidationError(f"Nested more than {MAX_JSON_DEPTH} deep.", field)
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise ValidationError(f"More than {MAX_JSON_VALUES:,} values.", field)
    try:
        level = [document := json.loads(text)]
    except RecursionError as error:
        raise too_deep from error
    except ValueError as error:
        raise ValidationError(f"Not valid JSON: {error}.", field) from error
    for _ in range(MAX_JSON_DEPTH + 1):
        if not (nested := [one.values() if type(one) is dict else one for one in level if type(one) in (dict, list)]):
            return document
        level = [value for values in nested for value in values]
    raise too_deep


def inspection_or_error(reply: Any) -> Inspection | ImageError | ServiceError:
    """What a reply to one query stands for: a problem document is an error."""
    if "proposals" in reply:
        return read_inspection(reply)
    if list(reply.get("errors", {})) == ["image"]:
        return ImageError(reply["errors"]["image"])
    return ServiceError(str(reply.get("detail", reply)), reply.get("status"))
