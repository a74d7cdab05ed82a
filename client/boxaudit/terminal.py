"""Short summaries for a terminal or a log. No line starts with a user's text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boxaudit.report import caveats, worth_a_look
from boxaudit_core.progress import printable
from boxaudit_core.records import ERROR_TYPES, Finding, ModelInfo, Report, Truth

if TYPE_CHECKING:
    from boxaudit.applying import Applied

TOP_PROPOSALS, TOP_FINDINGS, TOP_CHANGES = 5, 10, 50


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
    _show([*lines, f"Report: {out / 'report.html'}", f"Next: boxaudit review {out}"])


def show_model(model: ModelInfo, out: Path) -> None:
    lines = [f"Fitted on {model.images:,} images.", "   AP50   labels  class"] if model.calibrated else []
    for c in (c for c in model.classes if c.ap50 is not None):
        lines.append(f"  {c.ap50:5.2f} {c.labels:8,}  {c.name}{'' if c.checked else ' (unchecked)'}")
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


def show_evaluation(result: dict[str, Any]) -> None:
    for report, own in result.get("reviewed", {}).items():
        by_type = ", ".join(f"{count:,} {type}" for type, count in own["errors"].items())
        _show([f"Precision of the reviewed top {own['k']:,} of {report}: {own['precision']:.1%} ({by_type})."])
    if methods := result.get("methods"):
        width = max(map(len, ["Method", *methods]))
        lines = [f"| Errors      | {'Method':<{width}} |  AUROC | max F1 |     AP | P@{result['k']:<4} |"]
        lines.append(f"|{'-' * 13}|{'-' * (width + 2)}|" + "-------:|" * 4)
        for type in next(iter(methods.values())):
            for name, by_type in methods.items():
                values = (by_type[type][key] for key in ("auroc", "max_f1", "ap", "precision_at_k"))
                cells = " | ".join("     -" if value is None else f"{value:6.4f}" for value in values)
                lines.append(f"| {type:<11} | {name:<{width}} | {cells} |")
        _show(lines)


def show_truth(truth: Truth, out: Path) -> None:
    counts = Counter(error.type for error in truth.errors)
    planted = ", ".join(f"{counts[type]:,} {type}" for type in ERROR_TYPES)
    _show([f"Planted {planted}.", f"Labels: {out / 'noisy.json'}", f"Truth: {out / 'truth.json'}"])


def show_changes(applied: "Applied", out: Path | None) -> None:
    done, held = ([c for c in applied.changes if bool(c.held) == which] for which in (False, True))
    counts = ", ".join(f"{count:,} {action}" for action, count in Counter(c.action for c in done).most_common())
    lines = [
        f"{'Changed' if out else 'Would change'} {len(done):,} labels in {applied.files:,} files: {counts or 'none'}."
    ]
    for change in [*held, *([] if out else done)][:TOP_CHANGES]:
        where = ", ".join(filter(None, (change.image, change.before.place if change.before else None)))
        lines.append(f"  {'held back' if change.held else change.action}: {where}: {change.held or change.why}")
    if held:
        lines.append(f"Held back {len(held):,} fixes.")
    lines += [f"Note: {note}" for note in applied.notes]
    _show([*lines, f"Fixed copy, with a list of the changes: {out}"] if out else lines)


def _tally(findings: Sequence[Finding]) -> str:
    counts = Counter(found.code for found in findings).most_common()
    return "Rule findings: " + (", ".join(f"{count:,} {code}" for code, count in counts) or "none") + "."


def _show(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))
