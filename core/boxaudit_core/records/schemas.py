"""The JSON form of the records. These schemas serve the API, the handler, the client and the files."""

import math
from typing import Any, ClassVar

from marshmallow import EXCLUDE, RAISE, Schema, ValidationError, fields, post_dump, post_load, validate

from boxaudit_core import geometry, records
from boxaudit_core.geometry import Box

REPORT_VERSION = 1


class BoxField(fields.Field[Box]):
    """[x, y, w, h] outside, xyxy inside. A null is a value that is not finite, as JavaScript writes it."""

    def __init__(self, data_key: str = "bbox", **options: Any) -> None:
        shape = {"type": "array", "items": {"type": ["number", "null"]}, "minItems": 4, "maxItems": 4}
        super().__init__(data_key=data_key, metadata={"description": "[x, y, w, h] in pixels", **shape}, **options)

    def _serialize(self, value: Box | None, *_: Any, **__: Any) -> Any:
        if value is None:
            return None
        xywh = geometry.to_xywh(geometry.rounded(value))
        return [round(v, 2) if math.isfinite(v) else None for v in xywh]

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> Box:
        if not isinstance(value, list | tuple) or len(value) != 4:
            raise ValidationError("Must be four numbers: [x, y, w, h].")
        number = fields.Float(allow_nan=True)
        xywh: list[Any] = [math.nan if v is None else number.deserialize(v) for v in value]
        return geometry.rounded(geometry.from_xywh(xywh))


class IdField(fields.Field[records.LabelId]):
    def __init__(self, **options: Any) -> None:
        super().__init__(metadata={"type": ["integer", "string"]}, **options)

    def _deserialize(self, value: Any, *_: Any, **__: Any) -> records.LabelId:
        if type(value) not in (int, str):
            raise ValidationError("Must be a whole number or a string.")
        return value


class RecordSchema(Schema):
    """Loads to the frozen dataclass named in `record`. Fields that it does not know are passed over."""

    record: ClassVar[type]

    class Meta:
        unknown = EXCLUDE

    @post_load
    def build(self, data: dict[str, Any], **_: Any) -> Any:
        return self.record(**{key: tuple(v) if isinstance(v, list) else v for key, v in data.items()})


def _text(**options: Any) -> fields.String:
    return fields.String(required=True, **options)


def _count(**options: Any) -> fields.Integer:
    return fields.Integer(required=True, **options)


def _number(**options: Any) -> fields.Float:
    return fields.Float(required=True, **options)


def _many(schema: type[Schema], **options: Any) -> fields.List[Any]:
    return fields.List(fields.Nested(schema), required=True, **options)


def _names() -> fields.List[str]:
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
    code = _text()
    severity = _text(validate=validate.OneOf(["error", "warning", "info"]))
    message = _text()
    image = _text(allow_none=True)
    annotation_id = IdField(required=True, allow_none=True)
    file = _text(allow_none=True)
    place = _text(allow_none=True)


class LossSchema(RecordSchema):
    record = records.Loss
    total = _number(allow_none=True)
    rpn_cls = _number(allow_none=True)
    rpn_reg = _number(allow_none=True)
    roi_cls = _number(allow_none=True)
    roi_reg = _number(allow_none=True)


class SuggestionSchema(RecordSchema):
    record = records.Suggestion
    category = _text(allow_none=True)
    xyxy = BoxField(required=True, allow_none=True)
    parts = fields.List(BoxField(), required=True)


class ProposalSchema(RecordSchema):
    record = records.Proposal
    image = _text()
    annotation_id = IdField(required=True, allow_none=True)
    position = _count(allow_none=True)
    type = _text(validate=validate.OneOf(records.ERROR_TYPES))
    score = _number()
    xyxy = BoxField(required=True)
    category = _text()
    suggestion = fields.Nested(SuggestionSchema, required=True)
    loss = fields.Nested(LossSchema, required=True)
    reason = _text()


class InspectionSchema(RecordSchema):
    record = records.Inspection
    image = _text()
    width = _count()
    height = _count()
    method = _text()
    calibrated = fields.Boolean(dump_only=True)
    fold = _count()
    score = fields.Float(dump_only=True)
    proposals = _many(ProposalSchema)
    findings = _many(FindingSchema)
    unchecked_classes = _names()


class ImageScoreSchema(RecordSchema):
    record = records.ImageScore
    image = _text()
    score = _number()


class ClassQualitySchema(RecordSchema):
    record = records.ClassQuality
    name = _text()
    labels = _count()
    ap50 = _number(allow_none=True)
    checked = fields.Boolean(required=True)


class ModelInfoSchema(RecordSchema):
    record = records.ModelInfo
    detector = _text()
    classes = _many(ClassQualitySchema)
    folds = _count()
    images = _count()
    seed = _count()
    warnings = _names()
    calibrated = fields.Boolean()
    error_rate = fields.Float(allow_none=True)
    identity = fields.String()


class SummarySchema(RecordSchema):
    record = records.Summary
    format = _text()
    images = _count()
    images_not_checked = _count()
    annotations = _count()
    unchecked_classes = _names()


class ReportSchema(RecordSchema):
    record = records.Report
    dataset = _text()
    method = _text()
    thresholds = fields.Nested(ThresholdsSchema)
    shard = fields.List(fields.Integer(), allow_none=True)
    batch = fields.String(allow_none=True)
    summary = fields.Nested(SummarySchema, required=True)
    estimated_errors = fields.Dict(fields.String(), fields.Float(), dump_only=True, allow_none=True)
    model = fields.Nested(ModelInfoSchema, required=True)
    images = _many(ImageScoreSchema)
    proposals = _many(ProposalSchema)
    findings = _many(FindingSchema)


class KnownErrorSchema(RecordSchema):
    record = records.KnownError
    type = _text(validate=validate.OneOf(records.ERROR_TYPES))
    image = _text()
    annotation_id = IdField(allow_none=True)
    xyxy = BoxField(required=True)
    true_xyxy = BoxField("true_bbox", allow_none=True)
    true_category = fields.String(allow_none=True)


class TruthSchema(RecordSchema):
    record = records.Truth
    errors = _many(KnownErrorSchema)
    labels = fields.Integer(allow_none=True)
    images = fields.List(fields.String(), allow_none=True)
    # marshmallow takes fields off the class, so this does not hide Schema.only.
    only = fields.String(allow_none=True, validate=validate.OneOf(records.ERROR_TYPES))  # type: ignore[assignment]
    ignore = fields.List(IdField(), allow_none=True)

    @post_dump
    def leave_out_nulls(self, data: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {key: value for key, value in data.items() if value is not None}


def field_errors(error: ValidationError) -> dict[str, str]:
    """Marshmallow's nested messages by path, such as annotations[2].bbox."""

    def flat(messages: Any, path: str) -> dict[str, str]:
        if not isinstance(messages, dict):
            return {path.lstrip(".") or "body": " ".join(messages)}
        steps = {key: f"[{key}]" if isinstance(key, int) else "" if key == "_schema" else f".{key}" for key in messages}
        return {at: text for key, step in steps.items() for at, text in flat(messages[key], path + step).items()}

    return flat(error.normalized_messages(), "")
