"""Formats a check's result for a terminal, for programs, and for CI systems.

Class and file names come from users, so each format escapes whatever it would otherwise take for markup or a command.
"""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from boxaudit.checking.verdict import Check
from boxaudit.reports.shortlist import score_text
from boxaudit_core.records import Finding, Proposal, Sample, codec
from boxaudit_core.records.schemas import FindingSchema, ProposalSchema
from boxaudit_core.runtime.progress import counted, printable

MAX_TERMINAL_ROWS = 20
# GitHub shows this many annotations of each level.
MAX_ANNOTATIONS = 10
# GitHub drops a step summary that is over 1 MiB.
MAX_SUMMARY_ROWS = 100
MAX_CELL_CHARACTERS = 400
_HEADLINES = {"passed": "Passed", "failed": "Failed", "error": "Could not check"}
_WEAK_HEADING = "Most suspect of each type, though each is more likely right than wrong:"
_JUNIT_OUTCOMES = {"passed": None, "failed": "failure", "error": "error"}


@dataclass(frozen=True)
class _Item:
    """A finding or a proposal, as the formats list it."""

    # "error", "warning" or "notice", as GitHub calls them.
    level: str
    title: str
    where: str
    message: str
    # The label file, relative to the root of the checkout.
    file: str | None = None
    line: str | None = None


def as_lines(check: Check) -> list[str]:
    items = _items(check)
    lines = [f"  {item.level} {item.title}: {item.where}: {item.message}" for item in items[:MAX_TERMINAL_ROWS]]
    if len(items) > MAX_TERMINAL_ROWS:
        lines.append(f"  and {len(items) - MAX_TERMINAL_ROWS:,} more; --json and --out list them all.")
    weak_items = _proposal_items(check, check.weak_proposals)
    if weak_items:
        lines.append(_WEAK_HEADING)
        lines += [f"  {item.title}: {item.where}: {item.message}" for item in weak_items]
    lines += _summary_lines(check)
    return [printable(line) for line in lines]


def as_json(check: Check) -> dict[str, Any]:
    write_finding = codec.writer(FindingSchema())
    write_proposal = codec.writer(ProposalSchema())
    document = {name: value for name, value in vars(check).items() if name != "batch"}
    document["error_rate"] = None if check.error_rate is None else asdict(check.error_rate)
    document["findings"] = [write_finding(finding) for finding in check.findings]
    document["proposals"] = [write_proposal(proposal) for proposal in check.proposals]
    document["weak_proposals"] = [write_proposal(proposal) for proposal in check.weak_proposals]
    return document


def as_junit(check: Check) -> bytes:
    """A test case for the verdict, and one for each finding and proposal. Only what fails the check is a failure."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="boxaudit")
    _add_test_case(suite, "batch", "verdict", _JUNIT_OUTCOMES[check.status], " ".join(_summary_lines(check)))

    name_counts: Counter[str] = Counter()
    for item in _items(check):
        name = f"{item.title}: {item.where}"
        # GitLab keeps only the first case of each name, so repeats are numbered.
        name_counts[name] += 1
        if name_counts[name] > 1:
            name = f"{name} ({name_counts[name]})"
        outcome = "failure" if item.level == "error" else None
        _add_test_case(suite, "labels", name, outcome, item.message)

    suite.set("tests", str(len(suite.findall("testcase"))))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("errors", str(len(suite.findall("*/error"))))
    return tostring(root, "utf-8", xml_declaration=True)


def _add_test_case(suite: Element, group: str, name: str, outcome: str | None, text: str) -> None:
    """`outcome` is "failure", "error", or None for a case that passes."""
    case = SubElement(suite, "testcase", classname=f"boxaudit.{group}", name=printable(name))
    text = printable(text)
    if outcome is None:
        SubElement(case, "system-out").text = text
    else:
        SubElement(case, outcome, message=text).text = text


def as_annotations(check: Check) -> Iterator[str]:
    """Yield GitHub workflow commands, which annotate the run and the label files.

    Weak proposals get none, since a sound batch has them too.
    """
    items = _items(check)
    if not check.passed:
        items.insert(0, _Item(level="error", title="check", where="", message=" ".join(_summary_lines(check))))
    for level in ("error", "warning", "notice"):
        at_level = [item for item in items if item.level == level]
        for item in at_level[:MAX_ANNOTATIONS]:
            yield _workflow_command(item)


def _workflow_command(item: _Item) -> str:
    properties = {"file": item.file, "line": item.line, "title": f"boxaudit {item.title}"}
    pairs = [f"{key}={_percent_encoded(value, '%:,')}" for key, value in properties.items() if value]
    message = ": ".join(part for part in (item.where, item.message) if part)
    return f"::{item.level} {','.join(pairs)}::{_percent_encoded(message, '%')}"


def _percent_encoded(text: str, special: str) -> str:
    return "".join(f"%{ord(character):02X}" if character in special else character for character in printable(text))


def as_markdown(check: Check) -> str:
    """GitHub's step summary: the verdict, a table of the findings and proposals, and one of the weak proposals."""
    *details, verdict = _summary_lines(check)
    lines = [f"### boxaudit: {_HEADLINES[check.status]}", ""]
    lines += [f"- {_inline_code(line)}" for line in (verdict, *details)]
    lines.append("")

    items = _items(check)
    if items:
        lines += ["| Level | Kind | Where | What |", "|---|---|---|---|"]
    for item in items[:MAX_SUMMARY_ROWS]:
        lines.append(f"| {item.level} | {item.title} | {_inline_code(item.where)} | {_inline_code(item.message)} |")
    if len(items) > MAX_SUMMARY_ROWS:
        lines += ["", f"And {len(items) - MAX_SUMMARY_ROWS:,} more."]

    weak_items = _proposal_items(check, check.weak_proposals)
    if weak_items:
        lines += ["", _WEAK_HEADING, "", "| Kind | Where | What |", "|---|---|---|"]
    for item in weak_items:
        lines.append(f"| {item.title} | {_inline_code(item.where)} | {_inline_code(item.message)} |")
    return "\n".join(lines) + "\n"


def _inline_code(text: str) -> str:
    """Put text in a code tag with its punctuation as entities, so that no markup, link or mention is recognised."""
    shortened = printable(text)[:MAX_CELL_CHARACTERS]
    escaped = re.sub(r"[^\w .,%()]|_", lambda match: f"&#{ord(match[0])};", shortened)
    return f"<code>{escaped}</code>"


def _summary_lines(check: Check) -> list[str]:
    """What was checked, the error rate and the notes. The last line is the verdict."""
    lines = []
    if check.batch is not None:
        if check.images:
            lines.append(f"Checked {counted(check.images, 'image')} with {counted(check.labels, 'label')}.")
        else:
            lines.append("No image or label has changed.")
    estimate = check.error_rate
    if estimate is not None:
        interval = f"95% interval {estimate.low:.1%} to {estimate.high:.1%}"
        lines.append(f"Estimated error rate: {estimate.rate:.1%} ({interval}).")
    lines += [f"Note: {note}" for note in check.notes]
    lines.append(" ".join([f"{_HEADLINES[check.status]}.", *check.reasons]))
    return lines


def _items(check: Check) -> list[_Item]:
    if check.batch is None:
        return []
    items = [_finding_item(finding, check.batch.root) for finding in check.findings]
    return items + _proposal_items(check, check.proposals)


def _proposal_items(check: Check, proposals: Sequence[Proposal]) -> list[_Item]:
    if check.batch is None:
        return []
    samples = {sample.name: sample for sample in check.batch.samples}
    return [_proposal_item(proposal, samples[proposal.image], check.batch.root) for proposal in proposals]


def _finding_item(finding: Finding, root: Path) -> _Item:
    return _Item(
        level="notice" if finding.severity == "info" else finding.severity,
        title=finding.code,
        where=_where(finding.image or finding.file, finding.place),
        message=finding.message,
        file=_path_in_checkout(root, finding.file),
        line=_line_number(finding.place),
    )


def _proposal_item(proposal: Proposal, sample: Sample, root: Path) -> _Item:
    place = None if proposal.position is None else sample.labels[proposal.position].place
    left, top, _, _ = proposal.xyxy
    return _Item(
        level="warning",
        title=proposal.type,
        where=_where(proposal.image or sample.file, place),
        message=f"{proposal.reason} Box at {left:.0f}, {top:.0f}; probability {score_text(proposal.score)}.",
        file=_path_in_checkout(root, sample.file),
        line=_line_number(place),
    )


def _where(name: str | None, place: str | None) -> str:
    return ", ".join(part for part in (name, place) if part) or "the batch"


def _path_in_checkout(root: Path, file: str | None) -> str | None:
    """Relative to GitHub's workspace, or outside GitHub, to the current folder."""
    if not file:
        return None
    return Path(os.path.relpath(root / file, os.environ.get("GITHUB_WORKSPACE"))).as_posix()


def _line_number(place: str | None) -> str | None:
    """A finding holds its place only as text, such as "line 3"."""
    match = re.fullmatch(r"line (\d+)", place or "")
    return match[1] if match else None
