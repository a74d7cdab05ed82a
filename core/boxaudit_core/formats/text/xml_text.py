"""An XML file whose elements can be changed, added and removed in place."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from boxaudit_core.formats.text.splices import Splices
from boxaudit_core.records import XmlLocator

_START_TAG = re.compile(rb"""<(?:[^>"']|"[^"]*"|'[^']*')*>""")
_ATTRIBUTE = re.compile(rb"""([^\s=<]+)\s*=\s*("[^"]*"|'[^']*')""")
# How many bytes before an element are searched for its indentation.
_MAX_INDENT = 200


@dataclass(eq=False)
class Node:
    """An element. In bytes, it runs from `start` to `end`, and its content from `content_start` to `content_end`."""

    tag: str
    attributes: dict[str, str]
    start: int
    content_start: int
    content_end: int = 0
    end: int = 0
    children_by_tag: dict[str, list["Node"]] = field(default_factory=dict)
    last_child: "Node | None" = None

    def children(self, tag: str) -> list["Node"]:
        return self.children_by_tag.get(tag, [])


class _OffsetParser:
    """Parses XML into nodes that know their byte offsets, which ElementTree does not give."""

    def __init__(self, data: bytes) -> None:
        self.encoding = "utf-8"
        self._data = data
        self._parser = expat.ParserCreate()
        self._parser.XmlDeclHandler = self._on_declaration
        self._parser.StartElementHandler = self._on_start
        self._parser.EndElementHandler = self._on_end
        self._document = Node(tag="", attributes={}, start=0, content_start=0)
        self._open_nodes = [self._document]

    def parse(self) -> Node:
        """Return the root element."""
        self._parser.Parse(self._data, True)
        assert self._document.last_child is not None
        return self._document.last_child

    def _on_declaration(self, version: str, encoding: str | None, standalone: int) -> None:
        self.encoding = encoding or "utf-8"

    def _on_start(self, tag: str, attributes: dict[str, str]) -> None:
        start_tag = _START_TAG.match(self._data, self._parser.CurrentByteIndex)
        if start_tag is None:
            raise ValueError(f"<{tag}> comes from an entity")
        node = Node(tag=tag, attributes=attributes, start=start_tag.start(), content_start=start_tag.end())
        parent = self._open_nodes[-1]
        parent.children_by_tag.setdefault(tag, []).append(node)
        parent.last_child = node
        self._open_nodes.append(node)

    def _on_end(self, tag: str) -> None:
        node = self._open_nodes.pop()
        if self._data.endswith(b"/>", node.start, node.content_start):
            node.content_end = node.content_start
            node.end = node.content_start
        else:
            node.content_end = self._parser.CurrentByteIndex
            node.end = self._data.index(b">", node.content_end) + 1


class XmlText:
    """Every node and locator refers to the file as it was read."""

    def __init__(self, data: bytes) -> None:
        if b"\0" in data[:4]:
            raise ValueError("it is UTF-16; save it as UTF-8")
        parser = _OffsetParser(data)
        self.root = parser.parse()
        self._encoding = parser.encoding
        self._data = data
        self._splices = Splices(data)
        self._added: dict[Node, list[str]] = defaultdict(list)

    def __getitem__(self, locator: XmlLocator | None) -> Node:
        if locator is None:
            return self.root
        return self[locator.parent].children(locator.tag)[locator.index]

    def content(self, node: Node) -> bytes:
        return self._data[node.content_start : node.content_end]

    def set_text(self, node: Node, text: str) -> None:
        self._splices.replace(node.content_start, node.content_end, self._encode(escape(text)))

    def set_attributes(self, node: Node, values: Mapping[str, str]) -> None:
        """Change the attributes that the element has. Those that it lacks are not added."""
        for attribute in _ATTRIBUTE.finditer(self._data, node.start, node.content_start):
            name = attribute[1].decode(self._encoding)
            if name in values and values[name] != node.attributes[name]:
                self._splices.replace(attribute.start(2), attribute.end(2), self._encode(quoteattr(values[name])))

    def remove(self, node: Node) -> None:
        self._splices.delete(node.start - len(self._indent_of(node)), node.end)

    def append(self, parent: Node, markup: str) -> None:
        self._added[parent].append(markup)

    def result(self) -> bytes:
        for parent, elements in self._added.items():
            self._splice_additions(parent, elements)
        return self._splices.result()

    def _splice_additions(self, parent: Node, elements: list[str]) -> None:
        """Insert the new elements after the last child, indented like it."""
        last_child = parent.last_child
        indent = self._indent_of(last_child) if last_child else b""
        markup = b"".join(indent + self._encode(element) for element in elements)
        if last_child:
            self._splices.insert(last_child.end, markup)
        elif parent.end == parent.content_start:
            # A self-closing parent needs an end tag now.
            end_tag = self._encode(f"</{parent.tag}>")
            self._splices.replace(parent.end - len(b"/>"), parent.end, b">" + markup + end_tag)
        else:
            self._splices.insert(parent.content_start, markup)

    def _indent_of(self, node: Node) -> bytes:
        """The white space before the element, with its line break."""
        before = self._data[max(node.start - _MAX_INDENT, 0) : node.start]
        return before[len(before.rstrip()) :]

    def _encode(self, text: str) -> bytes:
        return text.encode(self._encoding, "xmlcharrefreplace")
