"""From decisions, proposals and findings to the changes that fix a dataset."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from boxaudit_core import geometry, rules
from boxaudit_core.corrections.decisions import SAME_PLACE, Decision, accepted, decided
from boxaudit_core.geometry import Box
from boxaudit_core.records import Dataset, ErrorType, Label, Proposal, Sample, Suggestion

# A new box that overlaps a label of its class this much is that label again.
ALREADY_THERE = 0.7


@dataclass(frozen=True)
class Change:
    """With no `before` it adds a label, and with no `after` it removes one. `held` says why it cannot be made."""

    image: str
    before: Label | None
    after: Label | None
    why: str
    held: str | None = None

    @property
    def action(self) -> str:
        if not (self.before and self.after):
            return "removed" if self.before else "added"
        return " and ".join(["relabelled"] * (self.before.category != self.after.category) + ["moved"] * self.moves)

    @property
    def moves(self) -> bool:
        return bool(
            self.before and self.after and geometry.rounded(self.before.xyxy) != geometry.rounded(self.after.xyxy)
        )


@dataclass(frozen=True)
class Wish:
    """A fix for the label of that class and box, or for the missing object there."""

    image: str
    type: ErrorType
    category: str
    xyxy: Box
    position: int | None
    fix: Suggestion
    why: str


def wishes(proposals: Sequence[Proposal], decisions: Sequence[Decision], above: float | None) -> list[Wish]:
    """The weakest first: likely proposals that nobody reviewed, then what reviewers accepted and stood by."""
    reviewed = decided(proposals, decisions)
    likely = (p for rank, p in enumerate(proposals) if above is not None and p.score >= above and rank not in reviewed)
    found = [
        Wish(p.image, p.type, p.category, p.xyxy, p.position, p.suggestion, f"{p.type}, probability {p.score:.2f}")
        for p in likely
    ][::-1]
    return found + [
        Wish(d.image, d.type, d.category, d.xyxy, d.position, d.fix, f"{d.type}, accepted in review")
        for d in accepted(decisions)
        if d.type and d.category is not None and d.xyxy and d.fix
    ]


def changes(dataset: Dataset, wanted: Sequence[Wish], repair: bool, drop_masks: bool) -> list[Change]:
    by_image = defaultdict(list)
    for wish in wanted:
        by_image[wish.image].append(wish)
    return [
        change
        for sample in dataset.samples
        if repair or sample.name in by_image
        for change in _changes_to(sample, by_image[sample.name], dataset, repair, drop_masks)
    ]


def _changes_to(sample: Sample, wanted: list[Wish], dataset: Dataset, repair: bool, drop_masks: bool) -> list[Change]:
    def checked(change: Change) -> Change:
        if change.after and dataset.class_ids and change.after.category not in (*dataset.classes, ""):
            return replace(change, held=f"The dataset has no class {change.after.category}.")
        if change.moves and change.before and change.before.shaped and not drop_masks:
            return replace(change, held="Its mask, polygon or rotation would not fit the new box; see --drop-masks.")
        return change

    edited = {position: checked(change) for position, change in _repairs(sample)} if repair else {}
    added: list[Change] = []
    for wish in wanted:
        boxes = [_on_image(box, sample) for box in wish.fix.parts or [wish.fix.xyxy] if box]
        new = [Label("", wish.fix.category or wish.category, box) for box in boxes]
        if wish.type != "missing":
            # With no such label, the fix was made before this audit, or the label was changed by hand.
            if (position := position_of(wish, sample.labels)) is None:
                continue
            old = sample.labels[position]
            # A fix leaves alone what it does not mention, so that a new class and a new box add up.
            so_far = edited[position].after or old if position in edited and not edited[position].held else old
            if new:
                first, moved = new.pop(0), geometry.rounded(wish.fix.xyxy or wish.xyxy) != geometry.rounded(wish.xyxy)
                category = so_far.category if first.category == old.category else first.category
                after = replace(old, category=category, xyxy=first.xyxy if moved or wish.fix.parts else so_far.xyxy)
            edited[position] = checked(Change(sample.name, old, after if boxes else None, wish.why))
            if edited[position].held:
                continue
        for label in new:
            added = [change for change in added if not repeats(label, [change.after])]
            added.append(checked(Change(sample.name, None, label, wish.why)))
    labels = [edited[i].after if i in edited and not edited[i].held else old for i, old in enumerate(sample.labels)]
    needed = [change for change in added if change.after and not repeats(change.after, labels)]
    return [change for _, change in sorted(edited.items()) if change.action] + needed


def _repairs(sample: Sample) -> Iterator[tuple[int, Change]]:
    positions = {label.place: position for position, label in enumerate(sample.labels)}
    for found in rules.screen(sample.labels, sample.size_wh, sample.name)[1]:
        old = sample.labels[position := positions[found.place]]
        if found.code in ("duplicate_label", "partly_outside"):
            clipped = replace(old, xyxy=_on_image(old.xyxy, sample)) if found.code == "partly_outside" else None
            yield position, Change(sample.name, old, clipped, found.code)


def position_of(about: Wish | Decision, labels: Sequence[Label]) -> int | None:
    """The label of that class and box. Of several that are alike, the one that stands where it stood."""
    apart = np.abs(geometry.stack(label.xyxy for label in labels) - np.array(about.xyxy)).max(1)
    alike = [i for i in np.flatnonzero(apart < SAME_PLACE).tolist() if labels[i].category == about.category]
    return about.position if about.position in alike else next(iter(alike), None)


def repeats(label: Label, others: Iterable[Label | None]) -> bool:
    boxes = geometry.stack(other.xyxy for other in others if other and other.category == label.category)
    return bool((geometry.paired_iou(boxes, np.array(label.xyxy)) >= ALREADY_THERE).any())


def _on_image(xyxy: Box, sample: Sample) -> Box:
    return geometry.rounded(geometry.clip(np.array(xyxy), sample.size_wh) if sample.size_wh else xyxy)
