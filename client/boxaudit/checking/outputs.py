"""A check's result for a terminal, for programs, and for CI systems. Users' text stays text in each."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from boxaudit.checking.verdict import Check
from boxaudit_core.records import codec
from boxaudit_core.records.schemas import FindingSchema, ProposalSchema
from boxaudit_core.runtime.progress import counted, printable

# GitHub shows this many annotations of each level, and drops a summary over 1 MiB.
ANNOTATIONS, SUMMARY_ROWS, CELL = 10, 100, 400
TERMINAL_ROWS = 20
_HEADLINES = {"passed": "Passed", "failed": "Failed", "error": "Could not check"}


@dataclass(frozen=True)
class _Item:
    """A finding or a proposal. `file` is from the top of the checkout."""

    level: str
    title: str
    where: str
    message: str
    file: str | None
    line: str | None


def as_lines(check: Check) -> list[str]:
    items = list(_items(check))
    lines = [f"  {one.level} {one.title}: {one.where}: {one.message}" for one in items[:TERMINAL_ROWS]]
    if len(items) > TERMINAL_ROWS:
        lines.append(f"  and {len(items) - TERMINAL_ROWS:,} more; --json and --out list them all.")
    return [printable(line) for line in (*lines, *_summary(check))]


def as_json(check: Check) -> dict[str, Any]:
    plain = {name: value for name, value in vars(check).items() if name != "batch"}
    return plain | {
        "error_rate": check.error_rate and asdict(check.error_rate),
        "findings": list(map(codec.writer(FindingSchema()), check.findings)),
        "proposals": list(map(codec.writer(ProposalSchema()), check.proposals)),
    }


def as_junit(check: Check) -> bytes:
    """A case for the verdict, and one for each finding and proposal. Only what fails the check is a failure."""
    suite, uses = Element("testsuite", name="boxaudit"), Counter[str]()

    def case(kind: str, name: str, outcome: str | None, text: str) -> None:
        # GitLab keeps only the first case of a name.
        uses[name] += 1
        name = printable(name if uses[name] == 1 else f"{name} ({uses[name]})")
        made = SubElement(suite, "testcase", classname=f"boxaudit.{kind}", name=name)
        SubElement(made, outcome or "system-out", {"message": printable(text)} if outcome else {}).text = printable(
            text
        )

    case("batch", "verdict", {"failed": "failure", "error": "error"}.get(check.status), " ".join(_summary(check)))
    for one in _items(check):
        case("labels", f"{one.title}: {one.where}", "failure" if one.level == "error" else None, one.message)
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    (suites := Element("testsuites")).append(suite)
    return tostring(suites, "utf-8", xml_declaration=True)


def as_annotations(check: Check) -> Iterator[str]:
    verdict = [_Item("error", "check", "", " ".join(_summary(check)), None, None)] * (not check.passed)
    items = [*verdict, *_items(check)]
    for level in ("error", "warning", "notice"):
        for one in islice((one for one in items if one.level == level), ANNOTATIONS):
            named = {"file": one.file, "line": one.line, "title": f"boxaudit {one.title}"}
            properties = ",".join(f"{key}={_escaped(value, '%:,')}" for key, value in named.items() if value)
            yield f"::{level} {properties}::{_escaped(': '.join(filter(None, (one.where, one.message))), '%')}"


def as_markdown(check: Check) -> str:
    items = list(_items(check))
    *lines, last = _summary(check)
    text = [f"### boxaudit: {_HEADLINES[check.status]}", "", *(f"- {_code(line)}" for line in (last, *lines)), ""]
    if items:
        text += ["| Level | Kind | Where | What |", "|---|---|---|---|"]
        text += [f"| {i.level} | {i.title} | {_code(i.where)} | {_code(i.message)} |" for i in items[:SUMMARY_ROWS]]
        text += ["", f"And {len(items) - SUMMARY_ROWS:,} more."] * (len(items) > SUMMARY_ROWS)
    return "\n".join([*text, ""])


def _summary(check: Check) -> list[str]:
    lines = []
    if check.batch is not None:
        lines.append(
            f"Checked {counted(check.images, 'image')} with {counted(check.labels, 'label')}."
            if check.images
            else "No image or label has changed."
        )
    if rate := check.error_rate:
        lines.append(f"Estimated error rate: {rate.rate:.1%} (95% interval {rate.low:.1%} to {rate.high:.1%}).")
    lines += [f"Note: {note}" for note in check.notes]
    return [*lines, " ".join([f"{_HEADLINES[check.status]}.", *check.reasons])]


def _items(check: Check) -> Iterator[_Item]:
    root, samples = (check.batch.root, {s.name: s for s in check.batch.samples}) if check.batch else (Path(), {})

    def item(level: str, title: str, image: str | None, file: str | None, place: str | None, message: str) -> _Item:
        line = re.fullmatch(r"line (\d+)", place or "")
        path = file and Path(os.path.relpath(root / file, os.environ.get("GITHUB_WORKSPACE"))).as_posix()
        where = ", ".join(filter(None, (image or file, place))) or "the batch"
        return _Item(level, title, where, message, path, line[1] if line else None)

    for found in check.findings:
        level = "notice" if found.severity == "info" else found.severity
        yield item(level, found.code, found.image, found.file, found.place, found.message)
    for p in check.proposals:
        place = None if p.position is None else samples[p.image].labels[p.position].place
        message = f"{p.reason} Box at {p.xyxy[0]:.0f}, {p.xyxy[1]:.0f}; probability {p.score:.2f}."
        yield item("warning", p.type, p.image, samples[p.image].file, place, message)


def _escaped(text: str, characters: str) -> str:
    return "".join(f"%{ord(c):02X}" if c in characters else c for c in printable(text))


def _code(text: str) -> str:
    """As entities in a code tag, where no markup, link or mention is recognised."""
    plain = re.sub(r"[^\w .,%()]|_", lambda found: f"&#{ord(found[0])};", printable(text)[:CELL])
    return f"<code>{plain}</code>"
