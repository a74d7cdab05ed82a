"""Short summaries for a terminal or a log.

No line starts with a user's text, which a CI runner could take for a command.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boxaudit.reports.report import caveats, errors_first
from boxaudit.reports.runs import describe_run
from boxaudit.reports.shortlist import LOW_SCORE, is_low, score_text, summary_proposals
from boxaudit_core.records import ERROR_TYPES, Finding, ModelInfo, Report, Run, Truth
from boxaudit_core.runtime.progress import counted, printable

if TYPE_CHECKING:
    from boxaudit.datasets.applying import Applied

MAX_RUNS = 10
MAX_CONFUSIONS = 5
MAX_CHANGES = 50
# For each list in a dataset's description.
MAX_ROWS = 10


def show(lines: Iterable[str]) -> None:
    """Print the lines, with control characters escaped."""
    print("\n".join(map(printable, lines)))


def show_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=1))


def show_report(report: Report, out: Path) -> None:
    summary = report.summary
    lines = [f"Checked {summary.images - summary.images_not_checked:,} images with {summary.annotations:,} labels."]
    lines += _error_range_lines(report)
    lines += _run_lines(report.runs)
    lines += _queue_lines(report)
    lines.append(_findings_total(report.findings))
    lines += _notes(caveats(report))
    lines.append(f"Report: {out / 'report.html'}")
    if not report.shard:
        lines.append(f"Next: boxaudit review {out}")
    show(lines)


def _error_range_lines(report: Report) -> Iterator[str]:
    ranges = report.error_ranges
    if ranges is None:
        return
    by_type = ", ".join(f"{_span(ranges[error_type], ',')} {error_type}" for error_type in ERROR_TYPES)
    yield f"There may be {_span(ranges['all'], ',')} errors: {by_type}."
    yield "No reviewer has confirmed this. The random sample in `boxaudit review` measures the error rate."


def _run_lines(runs: Sequence[Run]) -> Iterator[str]:
    if runs:
        yield "Runs of the same mistake:"
    for run in runs[:MAX_RUNS]:
        yield f"  {describe_run(run)}"
    if len(runs) > MAX_RUNS:
        yield f"  and {len(runs) - MAX_RUNS:,} more; the report names them all."


def _queue_lines(report: Report) -> Iterator[str]:
    top_proposals = summary_proposals(report)
    if not top_proposals:
        yield "There are no proposals. That does not show that the labels are right."
        return
    yield "Most suspect of each type:"
    for proposal in top_proposals:
        yield f"  {score_text(proposal.score):>5}  {proposal.type:<11}  {proposal.image}: {proposal.reason}"
    if any(is_low(proposal.score, report) for proposal in top_proposals):
        yield f"A score under {LOW_SCORE} is low, but the model underrates kinds of error that are new to it."


def show_model(model: ModelInfo, out: Path) -> None:
    lines = []
    if model.calibrated:
        lines.append(f"Fitted on {model.images:,} images.")
        lines.append("   AP50   labels  class")
    for quality in model.classes:
        if quality.ap50 is not None:
            remark = "" if quality.checked else " (unchecked)"
            lines.append(f"  {quality.ap50:5.2f} {quality.labels:8,}  {quality.name}{remark}")
    lines += _notes(model.warnings)
    lines.append(f"Model: {out}")
    show(lines)


def show_description(description: dict[str, Any]) -> None:
    findings = [Finding(**finding) for finding in description["findings"]]
    show(
        [
            *_contents_lines(description),
            *_findings_lines(findings),
            *_leakage_lines(description["leakage"]),
            *_conflict_lines(description["conflicting_duplicates"]),
            *_sample_size_lines(description["sample_size"]),
            *_class_noise_lines(description["class_noise"]),
            *_slice_lines(description["slices"]),
            *_confusion_lines(description["confusions"]),
            *_unconfirmed_lines(description),
        ]
    )


def _contents_lines(description: dict[str, Any]) -> Iterator[str]:
    yield "Read as {format}: {images:,} images, {annotations:,} labels.".format(**description)
    for title, key in (("Classes", "classes"), ("Splits", "splits"), ("Also", "counts")):
        if description[key]:
            yield f"{title}: " + ", ".join(f"{name} {count:,}" for name, count in description[key].items())
    groups = description["near_duplicates"]
    example = f", such as {' and '.join(groups[0][:2])}" if groups else ""
    yield f"Near-duplicates: {sum(map(len, groups)):,} images in {counted(len(groups), 'group')}{example}."


def _findings_lines(findings: Sequence[Finding]) -> Iterator[str]:
    yield _findings_total(findings)
    for finding in errors_first(findings)[:MAX_ROWS]:
        if finding.place:
            where = _join_present(", ", finding.file, finding.place)
        else:
            where = finding.image or finding.file or ""
        yield f"  {finding.severity} {finding.code}: {where}: {finding.message}"
    if len(findings) > MAX_ROWS:
        yield f"  and {len(findings) - MAX_ROWS:,} more; --json lists them all."


def _leakage_lines(leaks: list[dict[str, Any]] | None) -> Iterator[str]:
    if not leaks:
        return
    held_out = 0
    for leak in leaks:
        held_out += sum(len(names) for split, names in leak["splits"].items() if split != "train")
    yield f"Leakage: {len(leaks):,} groups span splits, with {held_out:,} held-out images. See `boxaudit split`."
    for leak in leaks[:MAX_ROWS]:
        counts = _count_list({split: len(names) for split, names in leak["splits"].items()})
        yield f"  group of {counts}: {leak['why']}: {' and '.join(leak['pair'])}"
    if len(leaks) > MAX_ROWS:
        yield f"  and {len(leaks) - MAX_ROWS:,} more; --out shows their pictures."


def _conflict_lines(conflicts: list[dict[str, Any]] | None) -> Iterator[str]:
    if conflicts:
        example = " and ".join(conflicts[0]["pair"])
        yield f"Copies whose labels disagree: {counted(len(conflicts), 'pair')}, such as {example}."


def _sample_size_lines(sample_size: dict[str, Any]) -> Iterator[str]:
    # Recall is measured on the held-out splits, if there are any.
    cells = [cell for cell in sample_size["cells"] if cell["split"] != "train"] or sample_size["cells"]
    too_small = [cell for cell in cells if cell["more_needed"]]
    too_small.sort(key=lambda cell: cell["objects"])
    yield (
        f"Sample size: a recall of {sample_size['recall']} to within {sample_size['margin']} takes "
        f"{sample_size['objects_needed']:,} objects of a class; {len(too_small):,} of {len(cells):,} here have fewer."
    )
    for cell in too_small[:MAX_ROWS]:
        low, high = cell["wilson"]
        interval = f"{low:.2f} to {high:.2f} (normal form +/- {cell['normal_margin']:.3f})"
        where = _join_present(" in ", cell["class"], cell["split"])
        yield f"  {cell['objects']:4} objects: {interval}, {cell['more_needed']} more needed: {where}"


def _class_noise_lines(noise: dict[str, Any] | None) -> Iterator[str]:
    if not noise:
        return

    def figure(key: str, style: str) -> str | None:
        """The range, if the share of wrong classes is an audit's estimate. Otherwise the one value."""
        if noise[f"{key}_range"] is not None:
            return _span(noise[f"{key}_range"], style)
        return None if noise[key] is None else format(noise[key], style)

    true_accuracy = figure("true_if_measured", ".3f")
    ending = "is out of reach." if true_accuracy is None else f"is truly {true_accuracy}."
    yield (
        f"With {figure('wrong_classes', '.1%')} wrong classes, a true accuracy of {noise['accuracy']} measures "
        f"{figure('measured_if_true', '.3f')}; a measured {noise['accuracy']} {ending}"
    )


def _slice_lines(slices: list[dict[str, Any]] | None) -> Iterator[str]:
    for attribute, rows in groupby(slices or [], lambda row: row["by"]):
        yield f"Possible error rate by {attribute}:"
        for row in islice(rows, MAX_ROWS):
            yield f"  {_span(row['rate_range'], '6.1%')} of {row['labels']:,.0f}: {row['value']}"


def _confusion_lines(confusions: list[dict[str, Any]] | None) -> Iterator[str]:
    if confusions:
        pairs = [
            f"{pair['labelled']} for {pair['seen']} {_span(pair['count_range'], ',')} times"
            for pair in confusions[:MAX_CONFUSIONS]
        ]
        yield "Most confused: " + ", ".join(pairs)


def _unconfirmed_lines(description: dict[str, Any]) -> Iterator[str]:
    noise = description["class_noise"] or {}
    if description["slices"] or description["confusions"] or noise.get("wrong_classes_range"):
        yield "No reviewer has confirmed these ranges. The random sample in `boxaudit review` measures the error rate."


def show_splits(splits: dict[str, Any], out: str | None) -> None:
    lines = [f"Dealt out {splits['groups']:,} groups of images."]
    for name, images in splits["images"].items():
        lines.append(f"  {name}: {len(images):,} images; {_count_list(splits['objects'][name])}")
    lines += _notes(splits["notes"])
    lines.append(f"Copy: {out}" if out else "Nothing was written; --out DIR writes the copy.")
    show(lines)


def show_agreement(agreement: dict[str, Any], out: str | None) -> None:
    images_in_a, images_in_b = agreement["images_only_in"]
    boxes_in_a, boxes_in_b = agreement["boxes_only_in"]
    lines = [
        f"Compared {agreement['images']:,} images; {images_in_a:,} are only in A and {images_in_b:,} only in B.",
        f"Boxes: {agreement['paired_boxes']:,} paired, {boxes_in_a:,} only in A, {boxes_in_b:,} only in B.",
    ]
    if iou := agreement["iou"]:
        kappa = "undefined with one class" if agreement["kappa"] is None else f"{agreement['kappa']:.3f}"
        lines.append(f"Class agreement: {agreement['class_agreement']:.1%}; kappa {kappa}.")
        for confusion in agreement["confusions"][:MAX_CONFUSIONS]:
            lines.append("  {count:,} times: {first} in A, {second} in B".format(**confusion))
        lines.append("IoU: median {median:.2f}; eight pairs in ten lie between {p10:.2f} and {p90:.2f}.".format(**iou))
        lines.append(f"The strictest IoU threshold that these labels support: {agreement['strictest_iou']:.2f}.")
    next_step = f"Next: boxaudit review {out}" if out else "--out DIR writes them for `boxaudit review`."
    lines.append(f"Disagreements: {agreement['disagreements']:,}. {next_step}")
    show(lines)


def show_evaluation(evaluation: dict[str, Any]) -> None:
    for report, review in evaluation.get("reviewed", {}).items():
        by_type = _count_list(review["errors"])
        show([f"Precision of the reviewed top {review['k']:,} of {report}: {review['precision']:.1%} ({by_type})."])
    if evaluation.get("methods"):
        show(_metrics_table(evaluation["methods"], evaluation["k"]))


def _metrics_table(methods: dict[str, Any], k: int) -> Iterator[str]:
    """A Markdown table with a row for each error type and method. `methods[method][error_type]` holds the metrics."""
    width = max(map(len, ["Method", *methods]))
    yield f"| Errors      | {'Method':<{width}} |  AUROC | max F1 |     AP | P@{k:<4} |"
    yield f"|-------------|{'-' * (width + 2)}|-------:|-------:|-------:|-------:|"
    error_types = next(iter(methods.values()))
    for error_type in error_types:
        for method, by_type in methods.items():
            values = [by_type[error_type][metric] for metric in ("auroc", "max_f1", "ap", "precision_at_k")]
            cells = " | ".join("     -" if value is None else f"{value:6.4f}" for value in values)
            yield f"| {error_type:<11} | {method:<{width}} | {cells} |"


def show_truth(truth: Truth, out: Path) -> None:
    counts = Counter(error.type for error in truth.errors)
    planted = _count_list({error_type: counts[error_type] for error_type in ERROR_TYPES})
    show([f"Planted {planted}.", f"Labels: {out / 'noisy.json'}", f"Truth: {out / 'truth.json'}"])


def show_changes(applied: "Applied", out: Path | None) -> None:
    """`out` is None after a dry run, which lists the changes. A real run lists only those that were held back."""
    done = [change for change in applied.changes if not change.held]
    held = [change for change in applied.changes if change.held]

    verb = "Changed" if out else "Would change"
    extent = f"{counted(len(done), 'label')} in {counted(applied.files, 'file')}"
    lines = [f"{verb} {extent}: {_most_common(change.action for change in done)}."]

    listed = held if out else held + done
    for change in listed[:MAX_CHANGES]:
        action = "held back" if change.held else change.action
        place = change.before.place if change.before else None
        lines.append(f"  {action}: {_join_present(', ', change.image, place)}: {change.held or change.why}")
    if held:
        lines.append(f"Held back {len(held):,} fixes.")
    lines += _notes(applied.notes)
    if out:
        lines.append(f"Fixed copy, with a list of the changes: {out}")
    show(lines)


def _findings_total(findings: Sequence[Finding]) -> str:
    return f"Rule findings: {_most_common(finding.code for finding in findings)}."


def _notes(notes: Iterable[str]) -> list[str]:
    return [f"Note: {note}" for note in notes]


def _span(ends: Sequence[float], style: str) -> str:
    """Such as "3 to 40". `style` is the format specification of each end."""
    low, high = ends
    return f"{low:{style}} to {high:{style}}"


def _count_list(counts: Mapping[str, int]) -> str:
    """Such as "3 missing, 1 spurious"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _most_common(names: Iterable[str]) -> str:
    """List how often each name occurs, commonest first."""
    counts = dict(Counter(names).most_common())
    return _count_list(counts) or "none"


def _join_present(separator: str, *parts: str | None) -> str:
    return separator.join(part for part in parts if part)
