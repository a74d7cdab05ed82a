"""Short summaries for a terminal or a log. No line starts with a user's text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boxaudit.reports.report import caveats, worth_a_look
from boxaudit_core.records import ERROR_TYPES, Finding, ModelInfo, Report, Truth
from boxaudit_core.runtime.progress import counted, printable

if TYPE_CHECKING:
    from boxaudit.datasets.applying import Applied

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
    show([*lines, f"Report: {out / 'report.html'}", *([] if report.shard else [f"Next: boxaudit review {out}"])])


def show_model(model: ModelInfo, out: Path) -> None:
    lines = [f"Fitted on {model.images:,} images.", "   AP50   labels  class"] if model.calibrated else []
    for c in (c for c in model.classes if c.ap50 is not None):
        lines.append(f"  {c.ap50:5.2f} {c.labels:8,}  {c.name}{'' if c.checked else ' (unchecked)'}")
    show([*lines, *(f"Note: {warning}" for warning in model.warnings), f"Model: {out}"])


def show_description(description: dict[str, Any]) -> None:
    findings, groups = [Finding(**found) for found in description["findings"]], description["near_duplicates"]
    lines = ["Read as {format}: {images:,} images, {annotations:,} labels.".format(**description)]
    for title, key in (("Classes", "classes"), ("Splits", "splits"), ("Also", "counts")):
        if description[key]:
            lines.append(f"{title}: " + ", ".join(f"{name} {count:,}" for name, count in description[key].items()))
    example = f", such as {' and '.join(groups[0][:2])}" if groups else ""
    lines += [
        f"Near-duplicates: {sum(map(len, groups)):,} images in {counted(len(groups), 'group')}{example}.",
        _tally(findings),
    ]
    for found in sorted(findings, key=lambda found: found.severity != "error")[:TOP_FINDINGS]:
        where = ", ".join(filter(None, (found.file, found.place) if found.place else (found.image or found.file,)))
        lines.append(f"  {found.severity} {found.code}: {where}: {found.message}")
    if len(findings) > TOP_FINDINGS:
        lines.append(f"  and {len(findings) - TOP_FINDINGS:,} more; --json lists them all.")
    show([*lines, *_about_duplicates(description), *_about_numbers(description)])


def _about_duplicates(trust: dict[str, Any]) -> Iterator[str]:
    if leaks := trust["leakage"]:
        held_out = sum(len(names) for leak in leaks for split, names in leak["splits"].items() if split != "train")
        yield f"Leakage: {len(leaks):,} groups span splits, with {held_out:,} held-out images. See `boxaudit split`."
        for leak in leaks[:TOP_FINDINGS]:
            counts = ", ".join(f"{len(names):,} {split}" for split, names in leak["splits"].items())
            yield f"  group of {counts}: {leak['why']}: {' and '.join(leak['pair'])}"
        yield from [f"  and {len(leaks) - TOP_FINDINGS:,} more; --out shows their pictures."] * (
            len(leaks) > TOP_FINDINGS
        )
    if conflicts := trust["conflicting_duplicates"]:
        example = " and ".join(conflicts[0]["pair"])
        yield f"Copies whose labels disagree: {counted(len(conflicts), 'pair')}, such as {example}."


def _about_numbers(trust: dict[str, Any]) -> Iterator[str]:
    size = trust["sample_size"]
    measured = [cell for cell in size["cells"] if cell["split"] != "train"] or size["cells"]
    few = sorted((cell for cell in measured if cell["more_needed"]), key=lambda cell: cell["objects"])
    yield (
        f"Sample size: a recall of {size['recall']} to within {size['margin']} takes {size['objects_needed']:,} "
        f"objects of a class; {len(few):,} of {len(measured):,} here have fewer."
    )
    for cell in few[:TOP_FINDINGS]:
        low, high = cell["wilson"]
        interval = f"{low:.2f} to {high:.2f} (normal form +/- {cell['normal_margin']:.3f})"
        where = " in ".join(filter(None, (cell["class"], cell["split"])))
        yield f"  {cell['objects']:4} objects: {interval}, {cell['more_needed']} more needed: {where}"
    if noise := trust["class_noise"]:
        true = noise["true_if_measured"]
        yield (
            f"With {noise['wrong_classes']:.1%} wrong classes, a true accuracy of {noise['accuracy']} measures "
            f"{noise['measured_if_true']:.3f}; a measured {noise['accuracy']} "
            + ("is out of reach." if true is None else f"is truly {true:.3f}.")
        )
    for by, own in groupby(trust["slices"] or [], lambda one: one["by"]):
        yield f"Estimated error rate by {by}:"
        for one in islice(own, TOP_FINDINGS):
            yield f"  {one['rate']:6.1%} ({one['low']:.1%} to {one['high']:.1%}) of {one['labels']:.0f}: {one['value']}"
    if pairs := trust["confusions"]:
        yield "Most confused: " + ", ".join(f"{p['labelled']} for {p['seen']} {p['count']:,.0f}" for p in pairs[:5])


def show_splits(result: dict[str, Any], out: str | None) -> None:
    lines = [f"Dealt out {result['groups']:,} groups of images."]
    for name, images in result["images"].items():
        lines.append(
            f"  {name}: {len(images):,} images; " + ", ".join(f"{n:,} {c}" for c, n in result["objects"][name].items())
        )
    lines += [f"Note: {note}" for note in result["notes"]]
    show([*lines, f"Copy: {out}" if out else "Nothing was written; --out DIR writes the copy."])


def show_agreement(result: dict[str, Any], out: str | None) -> None:
    lines = [
        "Compared {:,} images; {:,} are only in A and {:,} only in B.".format(
            result["images"], *result["images_only_in"]
        )
    ]
    lines.append(
        "Boxes: {:,} paired, {:,} only in A, {:,} only in B.".format(result["paired_boxes"], *result["boxes_only_in"])
    )
    if iou := result["iou"]:
        kappa = "undefined with one class" if result["kappa"] is None else f"{result['kappa']:.3f}"
        lines.append(f"Class agreement: {result['class_agreement']:.1%}; kappa {kappa}.")
        lines += ["  {count:,} times: {first} in A, {second} in B".format(**one) for one in result["confusions"][:5]]
        lines.append("IoU: median {median:.2f}; eight pairs in ten lie between {p10:.2f} and {p90:.2f}.".format(**iou))
        lines.append(f"The strictest IoU threshold that these labels support: {result['strictest_iou']:.2f}.")
    following = f"Next: boxaudit review {out}" if out else "--out DIR writes them for `boxaudit review`."
    show([*lines, f"Disagreements: {result['disagreements']:,}. {following}"])


def show_evaluation(result: dict[str, Any]) -> None:
    for report, own in result.get("reviewed", {}).items():
        by_type = ", ".join(f"{count:,} {type}" for type, count in own["errors"].items())
        show([f"Precision of the reviewed top {own['k']:,} of {report}: {own['precision']:.1%} ({by_type})."])
    if methods := result.get("methods"):
        width = max(map(len, ["Method", *methods]))
        lines = [f"| Errors      | {'Method':<{width}} |  AUROC | max F1 |     AP | P@{result['k']:<4} |"]
        lines.append(f"|{'-' * 13}|{'-' * (width + 2)}|" + "-------:|" * 4)
        for type in next(iter(methods.values())):
            for name, by_type in methods.items():
                values = (by_type[type][key] for key in ("auroc", "max_f1", "ap", "precision_at_k"))
                cells = " | ".join("     -" if value is None else f"{value:6.4f}" for value in values)
                lines.append(f"| {type:<11} | {name:<{width}} | {cells} |")
        show(lines)


def show_truth(truth: Truth, out: Path) -> None:
    counts = Counter(error.type for error in truth.errors)
    planted = ", ".join(f"{counts[type]:,} {type}" for type in ERROR_TYPES)
    show([f"Planted {planted}.", f"Labels: {out / 'noisy.json'}", f"Truth: {out / 'truth.json'}"])


def show_changes(applied: "Applied", out: Path | None) -> None:
    done, held = ([c for c in applied.changes if bool(c.held) == which] for which in (False, True))
    counts = ", ".join(f"{count:,} {action}" for action, count in Counter(c.action for c in done).most_common())
    extent = f"{counted(len(done), 'label')} in {counted(applied.files, 'file')}"
    lines = [f"{'Changed' if out else 'Would change'} {extent}: {counts or 'none'}."]
    for change in [*held, *([] if out else done)][:TOP_CHANGES]:
        where = ", ".join(filter(None, (change.image, change.before.place if change.before else None)))
        lines.append(f"  {'held back' if change.held else change.action}: {where}: {change.held or change.why}")
    if held:
        lines.append(f"Held back {len(held):,} fixes.")
    lines += [f"Note: {note}" for note in applied.notes]
    show([*lines, f"Fixed copy, with a list of the changes: {out}"] if out else lines)


def _tally(findings: Sequence[Finding]) -> str:
    counts = Counter(found.code for found in findings).most_common()
    return "Rule findings: " + (", ".join(f"{count:,} {code}" for code, count in counts) or "none") + "."


def show(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))
