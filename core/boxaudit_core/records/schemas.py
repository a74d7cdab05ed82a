"""The JSON form of the records. These schemas serve the API, the handler, the client and the files."""

import math
from typing import Any, ClassVar

from marshmallow import EXCLUDE, RAISE, Schema, ValidationError, fields, post_dump, post_load, validate

from boxaudit_core import geometry, records
from boxaudit_core.geometry import Box

REPORT_VERSION = 1


class BoxField(fields.Field[Box]):
    """A box: [x, y, w, h] in JSON, and xyxy in a record.

    A value that is not finite is null in JSON, as JavaScript writes it.
    """

    def __init__(self, data_key: str = "bbox", **options: Any) -> None:
        openapi = {"type": "array", "items": {"type": ["number", "null"]}, "minItems": 4, "maxItems": 4}
        super().__init__(data_key=data_key, metadata={"description": "[x, y, w, h] in pixels", **openapi}, **options)

    def _serialize(self, value: Box | None, *_: Any, **__: Any) -> Any:
        if value is None:
            return None
        xywh = geometry.to_xywh(geometry.rounded(value))
        return [round(number, 2) if math.isfinite(number) else None for number in xywh]

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> Box:
        if not isinstance(value, list | tuple) or len(value) != 4:
            raise ValidationError("Must be four numbers: [x, y, w, h].")
        float_field = fields.Float(allow_nan=True)
        xywh: list[Any] = [math.nan if number is None else float_field.deserialize(number) for number in value]
        return geometry.rounded(geometry.from_xywh(xywh))


class IdField(fields.Field[records.LabelId]):
    def __init__(self, **options: Any) -> None:
        super().__init__(metadata={"type": ["integer", "string"]}, **options)

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> records.LabelId:
        if type(value) not in (int, str):
            raise ValidationError("Must be a whole number or a string.")
        return value


class RecordSchema(Schema):
    """A schema that loads to the dataclass in `record`, with tuples for lists. Unknown fields are ignored."""

    record: ClassVar[type]

    class Meta:
        unknown = EXCLUDE

    @post_load
    def build(self, data: dict[str, Any], **_: Any) -> Any:
        attributes = {name: tuple(value) if isinstance(value, list) else value for name, value in data.items()}
        return self.record(**attributes)


def _required_string(**options: Any) -> fields.String:
    return fields.String(required=True, **options)


def _required_integer(**options: Any) -> fields.Integer:
    return fields.Integer(required=True, **options)


def _required_float(**options: Any) -> fields.Float:
    return fields.Float(required=True, **options)


def _required_records(schema: type[Schema], **options: Any) -> fields.List[Any]:
    return fields.List(fields.Nested(schema), required=True, **options)


def _required_strings() -> fields.List[str]:
    return fields.List(fields.String(), required=True)


class ThresholdsSchema(RecordSchema):
    record = records.Thresholds
    min_objectness = fields.Float(validate=validate.Range(0, 1))
    min_score = fields.Float(validate=validate.Range(0, 1))
    match_iou = fields.Float(validate=validate.Range(0, 1, min_inclusive=False))
    nms_iou = fields.Float(validate=validate.Range(0, 1))
    max_proposals = fields.Integer(validate=validate.Range(min=1))

    class Meta:
        unknown = RAISE


class FindingSchema(RecordSchema):
    record = records.Finding
    code = _required_string()
    severity = _required_string(validate=validate.OneOf(["error", "warning", "info"]))
    message = _required_string()
    image = _required_string(allow_none=True)
    annotation_id = IdField(required=True, allow_none=True)
    file = _required_string(allow_none=True)
    place = _required_string(allow_none=True)


class LossSchema(RecordSchema):
    record = records.Loss
    total = _required_float(allow_none=True)
    rpn_cls = _required_float(allow_none=True)
    rpn_reg = _required_float(allow_none=True)
    roi_cls = _required_float(allow_none=True)
    roi_reg = _required_float(allow_none=True)


class SuggestionSchema(RecordSchema):
    record = records.Suggestion
    category = _required_string(allow_none=True)
    xyxy = BoxField(required=True, allow_none=True)
    parts = fields.List(BoxField(), required=True)


class ProposalSchema(RecordSchema):
    record = records.Proposal
    image = _required_string()
    annotation_id = IdField(required=True, allow_none=True)
    position = _required_integer(allow_none=True)
    type = _required_string(validate=validate.OneOf(records.ERROR_TYPES))
    score = _required_float()
    xyxy = BoxField(required=True)
    category = _required_string()
    suggestion = fields.Nested(SuggestionSchema, required=True)
    loss = fields.Nested(LossSchema, required=True)
    reason = _required_string()


class InspectionSchema(RecordSchema):
    record = records.Inspection
    image = _required_string()
    width = _required_integer()
    height = _required_integer()
    method = _required_string()
    calibrated = fields.Boolean(dump_only=True)
    fold = _required_integer()
    score = fields.Float(dump_only=True)
    proposals = _required_records(ProposalSchema)
    findings = _required_records(FindingSchema)
    unchecked_classes = _required_strings()


class ImageScoreSchema(RecordSchema):
    record = records.ImageScore
    image = _required_string()
    score = _required_float()


class ClassQualitySchema(RecordSchema):
    record = records.ClassQuality
    name = _required_string()
    labels = _required_integer()
    ap50 = _required_float(allow_none=True)
    checked = fields.Boolean(required=True)


class ModelInfoSchema(RecordSchema):
    record = records.ModelInfo
    detector = _required_string()
    classes = _required_records(ClassQualitySchema)
    folds = _required_integer()
    images = _required_integer()
    seed = _required_integer()
    warnings = _required_strings()
    calibrated = fields.Boolean()
    error_rate = fields.Float(allow_none=True)
    identity = fields.String()


class SummarySchema(RecordSchema):
    record = records.Summary
    format = _required_string()
    images = _required_integer()
    images_not_checked = _required_integer()
    annotations = _required_integer()
    unchecked_classes = _required_strings()


class RunSchema(RecordSchema):
    record = records.Run
    category = _required_string()
    predicted = _required_string()
    by = _required_string()
    value = fields.String(required=True, allow_none=True)
    images = _required_strings()
    labels = _required_integer()


class ReportSchema(RecordSchema):
    record = records.Report
    dataset = _required_string()
    method = _required_string()
    thresholds = fields.Nested(ThresholdsSchema)
    shard = fields.List(fields.Integer(), allow_none=True)
    batch = fields.String(allow_none=True)
    summary = fields.Nested(SummarySchema, required=True)
    estimated_errors = fields.Dict(fields.String(), fields.Float(), dump_only=True, allow_none=True)
    error_ranges = fields.Dict(fields.String(), fields.List(fields.Integer()), dump_only=True, allow_none=True)
    runs = fields.List(fields.Nested(RunSchema))
    model = fields.Nested(ModelInfoSchema, required=True)
    images = _required_records(ImageScoreSchema)
    proposals = _required_records(ProposalSchema)
    findings = _required_records(FindingSchema)


class KnownErrorSchema(RecordSchema):
    record = records.KnownError
    type = _required_string(validate=validate.OneOf(records.ERROR_TYPES))
    image = _required_string()
    annotation_id = IdField(allow_none=True)
    xyxy = BoxField(required=True)
    true_xyxy = BoxField("true_bbox", allow_none=True)
    true_category = fields.String(allow_none=True)


class TruthSchema(RecordSchema):
    record = records.Truth
    errors = _required_records(KnownErrorSchema)
    labels = fields.Integer(allow_none=True)
    images = fields.List(fields.String(), allow_none=True)
    # marshmallow takes fields off the class, so this does not hide Schema.only.
    only = fields.String(allow_none=True, validate=validate.OneOf(records.ERROR_TYPES))  # type: ignore[assignment]
    ignore = fields.List(IdField(), allow_none=True)

    @post_dump
    def leave_out_nulls(self, data: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {key: value for key, value in data.items() if value is not None}


def field_errors(error: ValidationError) -> dict[str, str]:
    """Flatten marshmallow's nested messages to one message for each path, such as annotations[2].bbox."""
    return _flatten_messages(error.normalized_messages(), path="")


def _flatten_messages(messages: Any, path: str) -> dict[str, str]:
    if not isinstance(messages, dict):
        return {path.lstrip(".") or "body": " ".join(messages)}
    by_path: dict[str, str] = {}
    for key, nested in messages.items():
        if isinstance(key, int):
            nested_path = f"{path}[{key}]"
        elif key == "_schema":  # marshmallow's key for errors about the object as a whole
            nested_path = path
        else:
            nested_path = f"{path}.{key}"
        by_path.update(_flatten_messages(nested, nested_path))
    return by_path
