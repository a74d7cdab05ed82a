"""A JSON file whose values can be replaced, added and removed in place.

A path is the keys and indices that lead to a value. Changes refer to the file as it was read.
"""

import json
import re
from collections import defaultdict
from typing import Any

from boxaudit_core.formats.text.splices import Splices

Path = tuple[str | int, ...]
# Where an entry starts, where its value starts, and where both end.
_Span = tuple[int, int, int]
_GAP = re.compile(r"[\s,:]*")


def path_of(place: str) -> Path:
    """From a place such as "frames[3].labels[2]"."""
    return tuple(int(step) if step.isdecimal() else step for step in re.findall(r"\w+", place))


class JsonText:
    def __init__(self, data: bytes) -> None:
        self.document = json.loads(data.decode("utf-8-sig"))
        # One character for each byte, so that offsets agree. JSON's own marks are all ASCII.
        self._text, self._splices = data.decode("latin-1"), Splices(data)
        self._entries: dict[Path, dict[str | int, _Span]] = {}
        self._removed: dict[Path, set[str | int]] = defaultdict(set)
        self._added: dict[Path, list[str]] = defaultdict(list)

    def __getitem__(self, path: Path) -> Any:
        value = self.document
        for step in path:
            value = value[step]
        return value

    def set(self, path: Path, value: Any) -> None:
        if span := self._entries_of(path[:-1]).get(path[-1]):
            self._splices.put(span[1], span[2], self._dumped(value).encode())
        else:
            self._added[path[:-1]].append(f"{self._dumped(path[-1])}: {self._dumped(value)}")

    def append(self, path: Path, value: Any) -> None:
        self._added[path].append(self._dumped(value))

    def remove(self, path: Path) -> None:
        self._removed[path[:-1]].add(path[-1])

    def result(self) -> bytes:
        for path in {*self._removed, *self._added}:
            self._rearrange(path)
        return self._splices.result()

    def _rearrange(self, path: Path) -> None:
        entries, inside, any_kept = self._entries_of(path), self._start(path) + 1, False
        spans = list(entries.values())
        for index, (key, (start, _, end)) in enumerate(entries.items()):
            # An entry takes the comma before it along, or, if it is the first that is left, the one after.
            if key not in self._removed[path]:
                any_kept = True
            elif any_kept:
                self._splices.put(spans[index - 1][2], end, b"")
            else:
                self._splices.put(start, spans[index + 1][0] if index + 1 < len(spans) else end, b"")
        if added := self._added[path]:
            comma = "," + ((self._text[inside : spans[0][0]] if spans else "") or " ")
            end = spans[-1][2] if spans else inside
            self._splices.put(end, end, (comma * any_kept + comma.join(added)).encode())

    def _start(self, path: Path) -> int:
        if path:
            return self._entries_of(path[:-1])[path[-1]][1]
        return min(at for at in map(self._text.find, "[{") if at >= 0)

    def _entries_of(self, path: Path) -> dict[str | int, _Span]:
        if path not in self._entries:
            scan, at = json.JSONDecoder().raw_decode, self._start(path)
            entries, keyed = dict[str | int, _Span](), self._text[at] == "{"
            at += 1
            while self._text[start := self._past_gap(at)] not in "]}":
                key, at = scan(self._text, start) if keyed else (len(entries), start)
                value_start = self._past_gap(at)
                at = scan(self._text, value_start)[1]
                entries[key] = start, value_start, at
            self._entries[path] = entries
        return self._entries[path]

    def _past_gap(self, at: int) -> int:
        gap = _GAP.match(self._text, at)
        return gap.end() if gap else at

    def _dumped(self, value: Any) -> str:
        return json.dumps(value, ensure_ascii=self._text.isascii())
