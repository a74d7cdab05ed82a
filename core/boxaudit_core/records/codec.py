"""Fast conversion of records to and from JSON values, for data that boxaudit itself wrote.

A marshmallow schema is compiled to a plain function, which is several times faster but validates almost nothing.
"""

from collections.abc import Callable
from typing import Any

from marshmallow import fields

from boxaudit_core import geometry
from boxaudit_core.records.schemas import BoxField, InspectionSchema, RecordSchema

Converter = Callable[[Any], Any]


def writer(schema: RecordSchema) -> Converter:
    """Return a function that does what `schema.dump` does, but runs no hooks."""
    plan = [(field.data_key or name, name, _field_dumper(field)) for name, field in schema.dump_fields.items()]

    def dump(record: Any) -> dict[str, Any]:
        document = {}
        for json_key, attribute, convert in plan:
            value = getattr(record, attribute)
            if value is not None and convert is not None:
                value = convert(value)
            document[json_key] = value
        return document

    return dump


def reader(schema: RecordSchema) -> Converter:
    """Return a function that does what `schema.load` does. It raises TypeError or ValueError on a damaged document."""
    plan = [(field.data_key or name, name, _field_loader(field)) for name, field in schema.load_fields.items()]

    def load(document: dict[str, Any]) -> Any:
        attributes = {}
        for json_key, attribute, convert in plan:
            if json_key not in document:
                continue
            value = document[json_key]
            if value is not None and convert is not None:
                value = convert(value)
            attributes[attribute] = value
        return schema.record(**attributes)

    return load


def _field_dumper(field: fields.Field[Any]) -> Converter | None:
    """Return the field's conversion to JSON, or None if its value needs none."""
    if isinstance(field, fields.Nested) and isinstance(field.schema, RecordSchema):
        return writer(field.schema)
    if isinstance(field, fields.List):
        dump_item = _field_dumper(field.inner)
        if dump_item is None:
            return list
        return lambda items: [dump_item(item) for item in items]
    if isinstance(field, fields.Dict) and field.value_field is not None:
        dump_value = _field_dumper(field.value_field)
        if dump_value is None:
            return dict
        return lambda mapping: {key: dump_value(value) for key, value in mapping.items()}
    if isinstance(field, BoxField):
        return field._serialize
    return None


def _field_loader(field: fields.Field[Any]) -> Converter | None:
    """Return the field's conversion from JSON, or None if its value needs none."""
    if isinstance(field, fields.Nested) and isinstance(field.schema, RecordSchema):
        return reader(field.schema)
    if isinstance(field, fields.List):
        load_item = _field_loader(field.inner)
        if load_item is None:
            return tuple
        return lambda items: tuple(map(load_item, items))
    if isinstance(field, BoxField):
        return lambda xywh: geometry.rounded(geometry.from_xywh(xywh))
    return None


write_inspection = writer(InspectionSchema())
read_inspection = reader(InspectionSchema())
