"""A JSON file whose values can be replaced, added and removed in place."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from boxaudit_core.formats.text.splices import Splices
from boxaudit_core.records import JsonPath

_SEPARATORS = re.compile(r"[\s,:]*")


class _Span(NamedTuple):
    """The byte offsets of an entry of an object or a list. In an object, the key comes before `value_start`."""

    start: int
    value_start: int
    end: int


class JsonText:
    """Every path, and every value that is looked up, refers to the file as it was read."""

    def __init__(self, data: bytes) -> None:
        self._document = json.loads(data.decode("utf-8-sig"))
        # One character for each byte, so that offsets agree. JSON's own punctuation is all ASCII.
        self._text = data.decode("latin-1")
        self._splices = Splices(data)
        # Each of these is keyed by the path of an object or a list.
        self._spans: dict[JsonPath, dict[str | int, _Span]] = {}
        self._removed: dict[JsonPath, set[str | int]] = defaultdict(set)
        self._added: dict[JsonPath, list[str]] = defaultdict(list)

    def __getitem__(self, path: JsonPath) -> Any:
        value = self._document
        for step in path:
            value = value[step]
        return value

    def objects_in(self, path: JsonPath) -> list[dict[str, Any]]:
        """The items of a list that are JSON objects."""
        return [item for item in self[path] if isinstance(item, dict)]

    def set(self, path: JsonPath, value: Any) -> None:
        """Replace a value, or add it to its object if the key is new."""
        parent = path[:-1]
        key = path[-1]
        span = self._spans_in(parent).get(key)
        if span is None:
            self._added[parent].append(f"{self._dump(key)}: {self._dump(value)}")
        else:
            self._splices.replace(span.value_start, span.end, self._dump(value).encode())

    def update(self, path: JsonPath, fields: Mapping[str, Any]) -> None:
        """Set an object's fields. One that has the value already keeps its spelling."""
        for key, value in fields.items():
            if self[path].get(key) != value:
                self.set((*path, key), value)

    def append(self, path: JsonPath, value: Any) -> None:
        self._added[path].append(self._dump(value))

    def remove(self, path: JsonPath) -> None:
        self._removed[path[:-1]].add(path[-1])

    def result(self) -> bytes:
        for container in {*self._removed, *self._added}:
            self._splice_removals(container)
            self._splice_additions(container)
        return self._splices.result()

    def _splice_removals(self, container: JsonPath) -> None:
        """Delete each removed entry with the comma before it, or with the one after if no entry is left before it."""
        span_of = self._spans_in(container)
        spans = list(span_of.values())
        follows_kept_entry = False
        for index, (key, span) in enumerate(span_of.items()):
            if key not in self._removed[container]:
                follows_kept_entry = True
            elif follows_kept_entry:
                self._splices.delete(spans[index - 1].end, span.end)
            elif index + 1 < len(spans):
                self._splices.delete(span.start, spans[index + 1].start)
            else:
                self._splices.delete(span.start, span.end)

    def _splice_additions(self, container: JsonPath) -> None:
        """Insert the new entries after the last one, indented like the first."""
        if not self._added[container]:
            return
        span_of = self._spans_in(container)
        spans = list(span_of.values())
        after_bracket = self._start_of(container) + 1
        indent = self._text[after_bracket : spans[0].start] if spans else ""
        separator = "," + (indent or " ")
        entries = separator.join(self._added[container])
        if span_of.keys() - self._removed[container]:
            entries = separator + entries
        self._splices.insert(spans[-1].end if spans else after_bracket, entries.encode())

    def _start_of(self, container: JsonPath) -> int:
        """The offset of the opening bracket."""
        if container:
            return self._spans_in(container[:-1])[container[-1]].value_start
        return min(offset for offset in map(self._text.find, "[{") if offset >= 0)

    def _spans_in(self, container: JsonPath) -> dict[str | int, _Span]:
        if container not in self._spans:
            self._spans[container] = self._scan_entries(self._start_of(container))
        return self._spans[container]

    def _scan_entries(self, bracket: int) -> dict[str | int, _Span]:
        """The span of each entry, by key or index, of the object or list that opens at the offset `bracket`."""
        decode_at = json.JSONDecoder().raw_decode
        is_object = self._text[bracket] == "{"
        spans: dict[str | int, _Span] = {}
        start = self._skip_separators(bracket + 1)
        while self._text[start] not in "]}":
            if is_object:
                key, key_end = decode_at(self._text, start)
                value_start = self._skip_separators(key_end)
            else:
                key = len(spans)
                value_start = start
            _, end = decode_at(self._text, value_start)
            spans[key] = _Span(start, value_start, end)
            start = self._skip_separators(end)
        return spans

    def _skip_separators(self, offset: int) -> int:
        separators = _SEPARATORS.match(self._text, offset)
        return separators.end() if separators else offset

    def _dump(self, value: Any) -> str:
        """A file that is all ASCII stays so."""
        return json.dumps(value, ensure_ascii=self._text.isascii())
