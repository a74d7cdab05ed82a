"""Short summaries for a terminal or a log. No line starts with a user's text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from boxaudit.report import caveats, worth_a_look
from boxaudit_core.progress import printable
from boxaudit_core.records import Finding, ModelInfo, Report

TOP_PROPOSALS, TOP_FINDINGS = 5, 10


def show_report(report: Report, out: Path) -> None:
    summary = report.summary
    lines = [f"Checked {summary.images - summary.images_not_checked:,} images with {summary.annotations:,} labels."]
    if estimates := report.estimated_errors:
        by_type = ", ".join(f"{count:,.0f} {type}" for type, count in estimates.items())
        lines.append(f"The model's estimate of the errors it can see: {by_type}.")
    if shown := worth_a_look(report)[:TOP_PROPOSALS]:
        lines += ["Most suspect:", *(f"  {p.score:5.2f}  {p.type:<11}  {p.image}: {p.reason}" for p in shown)]
    else:
        lines.append("No label stands out as wrong.")
    lines.append(_tally(report.findings))
    lines += [f"Note: {caveat}" for caveat in caveats(report)]
    _show([*lines, f"Report: {out / 'report.html'}"])


def show_model(model: ModelInfo, out: Path) -> None:
    lines = [f"Fitted on {model.images:,} images.", "   AP50   labels  class"]
    lines += [f"  {c.ap50:5.2f} {c.labels:8,}  {c.name}{'' if c.checked else ' (unchecked)'}" for c in model.classes]
    _show([*lines, *(f"Note: {warning}" for warning in model.warnings), f"Model: {out}"])


def show_description(description: dict[str, Any]) -> None:
    findings, groups = [Finding(**found) for found in description["findings"]], description["near_duplicates"]
    lines = ["Read as {format}: {images:,} images, {annotations:,} labels.".format(**description)]
    for title, key in (("Classes", "classes"), ("Splits", "splits"), ("Also", "counts")):
        if description[key]:
            lines.append(f"{title}: " + ", ".join(f"{name} {count:,}" for name, count in description[key].items()))
    lines += [f"Near-duplicates: {sum(map(len, groups)):,} images in {len(groups):,} groups.", _tally(findings)]
    for found in sorted(findings, key=lambda found: found.severity != "error")[:TOP_FINDINGS]:
        where = ", ".join(filter(None, (found.file, found.place) if found.place else (found.image or found.file,)))
        lines.append(f"  {found.severity} {found.code}: {where}: {found.message}")
    if len(findings) > TOP_FINDINGS:
        lines.append(f"  and {len(findings) - TOP_FINDINGS:,} more; --json lists them all.")
    _show(lines)


def _tally(findings: Sequence[Finding]) -> str:
    counts = Counter(found.code for found in findings).most_common()
    return "Rule findings: " + (", ".join(f"{count:,} {code}" for code, count in counts) or "none") + "."


def _show(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))
