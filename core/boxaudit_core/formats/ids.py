"""The ids in JSON label files. They are opaque, and 7, 7.0 and "7" are the same id."""

from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from boxaudit_core.records import LabelId

# Longer ids stay text, since Python refuses to parse very long integers.
_MAX_DIGITS = 98


def id_text(id: Any) -> str:
    """The one spelling by which ids are compared."""
    if type(id) is float and id.is_integer():
        id = int(id)
    return str(id)


def as_number(id: str) -> LabelId:
    """The id as an int, if that int is written the same way: "7" becomes 7, and "007" stays."""
    if id.isdecimal() and len(id) <= _MAX_DIGITS and id == str(int(id)):
        return int(id)
    return id


def label_id(id: Any, position: int) -> LabelId:
    """A record's id as an int or text. A record with no id gets its position among the image's labels."""
    if id is None:
        return position
    if type(id) is int:
        return id
    return id_text(id)


def unused_ids(used_ids: Iterable[Any]) -> Iterator[LabelId]:
    """Ids for new records: numbers above all that are in use, as text if all of those are text."""
    ids = list(used_ids)
    numbers = [int(text) for text in map(id_text, ids) if text.isdecimal()]
    as_text = bool(ids) and all(isinstance(id, str) for id in ids)
    for number in count(max(numbers, default=0) + 1):
        yield str(number) if as_text else number
