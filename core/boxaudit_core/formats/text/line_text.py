"""A text file whose lines can be replaced, added and removed in place."""

_BOM = "\ufeff"


class LineText:
    """Lines are numbered from 1, as in the file that was read. Its BOM, line endings and indentation are kept."""

    def __init__(self, data: bytes) -> None:
        text = data.decode()
        self._bom = _BOM if text.startswith(_BOM) else ""
        self._newline = "\r\n" if "\r\n" in text else "\n"
        self._lines = text.removeprefix(_BOM).splitlines(keepends=True)
        self._added: list[str] = []

    def __getitem__(self, number: int) -> str:
        """The line without the white space around it."""
        return self._lines[number - 1].strip()

    def set(self, number: int, line: str) -> None:
        self._lines[number - 1] = self._lines[number - 1].replace(self[number], line)

    def remove(self, number: int) -> None:
        self._lines[number - 1] = ""

    def append(self, line: str) -> None:
        self._added.append(line + self._newline)

    def result(self) -> bytes:
        text = "".join(self._lines)
        if self._added and text and not text.endswith(("\n", "\r")):
            text += self._newline
        return (self._bom + text + "".join(self._added)).encode()
