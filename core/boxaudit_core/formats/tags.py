"""Turns the fields that a format does not define, such as an annotator's name, into tags."""

from collections.abc import Container
from typing import Any

from boxaudit_core.records import Tags

# A longer value is data, such as an embedded image, and no use for grouping.
_MAX_TAG_LENGTH = 200


def tags_in(record: Any, exclude: Container[str] = ()) -> Tags:
    """A record's text and integer fields, with those of the records directly in it, such as `attributes`.

    A list of strings becomes one value. Anything but a dict has no tags.
    """
    if not isinstance(record, dict):
        return ()
    tags: dict[str, str] = {}
    for name, content in record.items():
        if name in exclude:
            continue
        fields = content if isinstance(content, dict) else {name: content}
        for key, value in fields.items():
            if isinstance(value, list) and all(type(item) is str for item in value):
                value = ", ".join(value)
            if isinstance(value, str | int) and 0 < len(str(value)) <= _MAX_TAG_LENGTH:
                tags[str(key)] = str(value)
    return tuple(tags.items())
