"""An XML file whose elements can be changed, added and removed in place."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from boxaudit_core.formats.text.splices import Splices

_START_TAG = re.compile(rb"""<(?:[^>"']|"[^"]*"|'[^']*')*>""")
_ATTRIBUTE = re.compile(rb"""([^\s=<]+)\s*=\s*("[^"]*"|'[^']*')""")


@dataclass
class Node:
    """Byte offsets: the element is from `start` to `end`, and its content from `inner` to `inner_end`."""

    tag: str
    attributes: dict[str, str]
    start: int
    inner: int
    inner_end: int = 0
    end: int = 0
    children: list["Node"] = field(default_factory=list)

    def all(self, tag: str) -> list["Node"]:
        return [child for child in self.children if child.tag == tag]


class XmlText:
    def __init__(self, data: bytes) -> None:
        if b"\0" in data[:4]:
            raise ValueError("it is UTF-16; save it as UTF-8")
        self._data, self._splices, self._encoding = data, Splices(data), "utf-8"
        self._added: dict[int, tuple[Node, list[str]]] = {}
        parser, stack = expat.ParserCreate(), [Node("", {}, 0, 0)]

        def opened(tag: str, attributes: dict[str, str]) -> None:
            start_tag = _START_TAG.match(data, parser.CurrentByteIndex)
            if start_tag is None:
                raise ValueError(f"<{tag}> comes from an entity")
            stack[-1].children.append(node := Node(tag, attributes, *start_tag.span()))
            stack.append(node)

        def closed(_: str) -> None:
            node = stack.pop()
            node.inner_end = node.end = node.inner
            if data[node.inner - 2 : node.inner] != b"/>":
                node.inner_end, node.end = parser.CurrentByteIndex, data.index(b">", parser.CurrentByteIndex) + 1

        def declared(_: str, encoding: str | None, __: int) -> None:
            self._encoding = encoding or "utf-8"

        parser.StartElementHandler, parser.EndElementHandler, parser.XmlDeclHandler = opened, closed, declared
        parser.Parse(data, True)
        self.root = stack[0].children[0]

    def text(self, node: Node) -> bytes:
        return self._data[node.inner : node.inner_end]

    def set_text(self, node: Node, text: str) -> None:
        self._splices.put(node.inner, node.inner_end, self._encoded(escape(text)))

    def set_attributes(self, node: Node, values: Mapping[str, str]) -> None:
        """Only of those that it has."""
        for found in _ATTRIBUTE.finditer(self._data, node.start, node.inner):
            if (name := found[1].decode(self._encoding)) in values and values[name] != node.attributes[name]:
                self._splices.put(*found.span(2), self._encoded(quoteattr(values[name])))

    def remove(self, node: Node) -> None:
        self._splices.put(node.start - len(self._space_before(node.start)), node.end, b"")

    def append(self, parent: Node, markup: str) -> None:
        self._added.setdefault(parent.start, (parent, []))[1].append(markup)

    def result(self) -> bytes:
        for parent, markup in self._added.values():
            last = parent.children[-1] if parent.children else None
            indent = self._space_before(last.start) if last else b""
            new = b"".join(indent + self._encoded(element) for element in markup)
            if parent.end == parent.inner:
                self._splices.put(parent.end - 2, parent.end, b">" + new + self._encoded(f"</{parent.tag}>"))
            else:
                self._splices.put(at := last.end if last else parent.inner, at, new)
        return self._splices.result()

    def _space_before(self, offset: int) -> bytes:
        before = self._data[max(offset - 200, 0) : offset]
        return before[len(before.rstrip()) :]

    def _encoded(self, text: str) -> bytes:
        return text.encode(self._encoding, "xmlcharrefreplace")
