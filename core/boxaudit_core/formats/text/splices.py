"""Replaces ranges of a file's bytes."""


class Splices:
    """Collects replacements and makes them together, so that every offset refers to the original bytes."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._replacements: list[tuple[int, int, bytes]] = []

    def replace(self, start: int, end: int, new: bytes) -> None:
        self._replacements.append((start, end, new))

    def insert(self, offset: int, new: bytes) -> None:
        self.replace(offset, offset, new)

    def delete(self, start: int, end: int) -> None:
        self.replace(start, end, b"")

    def result(self) -> bytes:
        parts = []
        copied_to = 0
        # Sorted by range only, so that insertions at one offset keep their order.
        for start, end, new in sorted(self._replacements, key=lambda replacement: replacement[:2]):
            if start < copied_to:
                raise ValueError("two changes overlap")
            parts += [self._data[copied_to:start], new]
            copied_to = end
        parts.append(self._data[copied_to:])
        return b"".join(parts)
