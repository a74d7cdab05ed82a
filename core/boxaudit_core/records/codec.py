"""A schema as two plain functions, for what boxaudit itself wrote. They are several times quicker, and check little."""

from collections.abc import Callable
from typing import Any

from marshmallow import fields

from boxaudit_core import geometry
from boxaudit_core.records.schemas import BoxField, InspectionSchema, RecordSchema

Convert = Callable[[Any], Any]


def writer(schema: RecordSchema) -> Convert:
    """Gives what `schema.dump` does, short of its hooks."""
    plan = [(field.data_key or name, name, _writing(field)) for name, field in schema.dump_fields.items()]

    def write(record: Any) -> dict[str, Any]:
        return {
            key: value if (value := getattr(record, name)) is None or convert is None else convert(value)
            for key, name, convert in plan
        }

    return write


def reader(schema: RecordSchema) -> Convert:
    """Gives what `schema.load` does for a sound document. A damaged one raises TypeError or ValueError."""
    plan = [(field.data_key or name, name, _reading(field)) for name, field in schema.load_fields.items()]

    def read(plain: dict[str, Any]) -> Any:
        return schema.record(
            **{
                name: value if (value := plain[key]) is None or convert is None else convert(value)
                for key, name, convert in plan
                if key in plain
            }
        )

    return read


def _writing(field: fields.Field[Any]) -> Convert | None:
    if isinstance(field, fields.Nested) and isinstance(field.schema, RecordSchema):
        return writer(field.schema)
    if isinstance(field, fields.List):
        each = _writing(field.inner)
        return list if each is None else lambda values: [each(value) for value in values]
    return field._serialize if isinstance(field, BoxField) else None


def _reading(field: fields.Field[Any]) -> Convert | None:
    if isinstance(field, fields.Nested) and isinstance(field.schema, RecordSchema):
        return reader(field.schema)
    if isinstance(field, fields.List):
        each = _reading(field.inner)
        return tuple if each is None else lambda values: tuple(map(each, values))
    return (lambda xywh: geometry.rounded(geometry.from_xywh(xywh))) if isinstance(field, BoxField) else None


write_inspection, read_inspection = writer(InspectionSchema()), reader(InspectionSchema())
