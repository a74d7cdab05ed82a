"""Turns decisions, proposals and findings into the changes that fix a dataset.

`fix_requests` lists the fixes that were asked for, and `changes` resolves them against the dataset's present labels.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from boxaudit_core import geometry, rules
from boxaudit_core.corrections.decisions import SAME_BOX_TOLERANCE, Decision, accepted, decided
from boxaudit_core.geometry import Box
from boxaudit_core.records import ANY_CLASS, Dataset, ErrorType, Label, Proposal, Sample, Suggestion

# A new box that has this IoU with a label of its class is a duplicate of that label.
DUPLICATE_IOU = 0.7


@dataclass(frozen=True)
class Change:
    """A change to one label.

    Attributes:
        image: The name of the image.
        before: The label as it is, or None if the change adds a label.
        after: The label as it should be, or None if the change removes it.
        why: The reason for the change.
        held: If the change cannot be made, the reason why it is held back.
    """

    image: str
    before: Label | None
    after: Label | None
    why: str
    held: str | None = None

    @property
    def action(self) -> str:
        """One of "added", "removed", "relabelled", "moved" and "relabelled and moved", or "" if nothing changes."""
        if self.before is None:
            return "added"
        if self.after is None:
            return "removed"
        actions = []
        if self.before.category != self.after.category:
            actions.append("relabelled")
        if self.moves:
            actions.append("moved")
        return " and ".join(actions)

    @property
    def moves(self) -> bool:
        """Whether it gives an existing label another box."""
        if self.before is None or self.after is None:
            return False
        return geometry.rounded(self.before.xyxy) != geometry.rounded(self.after.xyxy)


@dataclass(frozen=True)
class FixRequest:
    """A fix that was asked for. `image` to `position` identify the label or the missing object, as in a `Proposal`."""

    image: str
    type: ErrorType
    category: str
    xyxy: Box
    position: int | None
    fix: Suggestion
    why: str


def fix_requests(proposals: Sequence[Proposal], decisions: Sequence[Decision], above: float | None) -> list[FixRequest]:
    """List the fixes to make, weakest first, so that a stronger one overrides a weaker one.

    First come the unreviewed proposals that score at least `above` (none if that is None), lowest score first.
    Then come the fixes that reviewers accepted.
    """
    requests = []
    if above is not None:
        reviewed = decided(proposals, decisions)
        for rank, proposal in enumerate(proposals):
            if proposal.score >= above and rank not in reviewed:
                requests.append(_request_from_proposal(proposal))
        requests.reverse()
    for decision in accepted(decisions):
        request = _request_from_decision(decision)
        if request is not None:
            requests.append(request)
    return requests


def _request_from_proposal(proposal: Proposal) -> FixRequest:
    return FixRequest(
        image=proposal.image,
        type=proposal.type,
        category=proposal.category,
        xyxy=proposal.xyxy,
        position=proposal.position,
        fix=proposal.suggestion,
        why=f"{proposal.type}, probability {proposal.score:.2f}",
    )


def _request_from_decision(decision: Decision) -> FixRequest | None:
    if decision.type is None or decision.category is None or decision.xyxy is None or decision.fix is None:
        return None
    return FixRequest(
        image=decision.image,
        type=decision.type,
        category=decision.category,
        xyxy=decision.xyxy,
        position=decision.position,
        fix=decision.fix,
        why=f"{decision.type}, accepted in review",
    )


def changes(dataset: Dataset, wanted: Sequence[FixRequest], repair: bool, drop_masks: bool) -> list[Change]:
    """Work out the changes to a dataset, including those that must be held back.

    Args:
        dataset: The present labels.
        wanted: The fixes to make, weakest first.
        repair: Whether to also remove duplicate labels, and clip boxes that reach past the image.
        drop_masks: Whether to move a box even if that loses its mask, polygon or rotation.
    """
    requests_by_image = defaultdict(list)
    for request in wanted:
        requests_by_image[request.image].append(request)

    all_changes = []
    for sample in dataset.samples:
        if not repair and sample.name not in requests_by_image:
            continue
        editor = _ImageEditor(sample, dataset, drop_masks)
        if repair:
            editor.repair()
        for request in requests_by_image[sample.name]:
            editor.apply(request)
        all_changes += editor.changes()
    return all_changes


class _ImageEditor:
    """Collects the changes to one image. Each existing label gets at most one."""

    def __init__(self, sample: Sample, dataset: Dataset, drop_masks: bool) -> None:
        self._sample = sample
        self._dataset = dataset
        self._drop_masks = drop_masks
        self._edits_by_position: dict[int, Change] = {}
        self._additions: list[Change] = []

    def repair(self) -> None:
        """Remove duplicate labels, and clip boxes that reach past the image."""
        sample = self._sample
        position_by_place = {label.place: position for position, label in enumerate(sample.labels)}
        _, findings = rules.screen(sample.labels, sample.size_wh, sample.name)
        for finding in findings:
            position = position_by_place[finding.place]
            label = sample.labels[position]
            if finding.code == "duplicate_label":
                self._edit(position, after=None, why=finding.code)
            elif finding.code == "partly_outside":
                self._edit(position, after=replace(label, xyxy=self._clip(label.xyxy)), why=finding.code)

    def apply(self, request: FixRequest) -> None:
        suggested = self._suggested_labels(request)
        if request.type == "missing":
            self._add(suggested, request.why)
            return

        position = position_of(request, self._sample.labels)
        if position is None:
            # The label is gone: the fix was made before this audit, or someone changed the label by hand.
            return
        if not suggested:
            self._edit(position, after=None, why=request.why)
            return

        # If the label covers several objects, it moves to the first, and the others get new labels.
        first, *others = suggested
        change = self._edit(position, after=self._updated_label(position, first, request), why=request.why)
        if not change.held:
            self._add(others, request.why)

    def changes(self) -> list[Change]:
        """The edits that change something, in label order, and then the additions that duplicate no label."""
        edits = [change for _, change in sorted(self._edits_by_position.items()) if change.action]
        labels = [self._current_label(position) for position in range(len(self._sample.labels))]
        additions = [change for change in self._additions if change.after and not is_duplicate(change.after, labels)]
        return edits + additions

    def _suggested_labels(self, request: FixRequest) -> list[Label]:
        """One label for each box of the fix. There are none if the fix is a removal."""
        category = request.fix.category or request.category
        boxes = request.fix.parts or [request.fix.xyxy]
        return [Label(id="", category=category, xyxy=self._clip(xyxy)) for xyxy in boxes if xyxy]

    def _updated_label(self, position: int, suggested: Label, request: FixRequest) -> Label:
        """Take from a fix only what it changes, so that a fix of the class and a fix of the box combine."""
        original = self._sample.labels[position]
        current = self._current_label(position) or original
        changes_class = suggested.category != original.category
        changes_box = geometry.rounded(request.fix.xyxy or request.xyxy) != geometry.rounded(request.xyxy)
        return replace(
            original,
            category=suggested.category if changes_class else current.category,
            xyxy=suggested.xyxy if changes_box or request.fix.parts else current.xyxy,
        )

    def _current_label(self, position: int) -> Label | None:
        """The label after the edits so far, or None if it has been removed."""
        edit = self._edits_by_position.get(position)
        if edit is None or edit.held:
            return self._sample.labels[position]
        return edit.after

    def _edit(self, position: int, after: Label | None, why: str) -> Change:
        change = self._make_change(before=self._sample.labels[position], after=after, why=why)
        self._edits_by_position[position] = change
        return change

    def _add(self, labels: Sequence[Label], why: str) -> None:
        for label in labels:
            # It replaces any earlier, and so weaker, addition of the same object.
            self._additions = [change for change in self._additions if not is_duplicate(label, [change.after])]
            self._additions.append(self._make_change(before=None, after=label, why=why))

    def _make_change(self, before: Label | None, after: Label | None, why: str) -> Change:
        """Make a change, which is held back if the label files could not store its result."""
        change = Change(image=self._sample.name, before=before, after=after, why=why)
        if after and self._dataset.class_ids and after.category not in (*self._dataset.classes, ANY_CLASS):
            return replace(change, held=f"The dataset has no class {after.category}.")
        if change.moves and before and before.shaped and not self._drop_masks:
            return replace(change, held="Its mask, polygon or rotation would not fit the new box; see --drop-masks.")
        return change

    def _clip(self, xyxy: Box) -> Box:
        """Clip a box to the image, if the image's size is known, and round it."""
        if self._sample.size_wh is None:
            return geometry.rounded(xyxy)
        return geometry.rounded(geometry.clip(np.array(xyxy), self._sample.size_wh))


def position_of(about: FixRequest | Decision, labels: Sequence[Label]) -> int | None:
    """Find the label with that class and box, or return None. Of several, prefer that at the recorded position."""
    labels_xyxy = geometry.stack(label.xyxy for label in labels)
    distances = np.abs(labels_xyxy - np.array(about.xyxy)).max(axis=1)
    same_box = np.flatnonzero(distances < SAME_BOX_TOLERANCE).tolist()
    matches = [position for position in same_box if labels[position].category == about.category]
    if about.position in matches:
        return about.position
    return matches[0] if matches else None


def is_duplicate(label: Label, others: Iterable[Label | None]) -> bool:
    """Whether a label would duplicate one of the others."""
    same_class_xyxy = geometry.stack(other.xyxy for other in others if other and other.category == label.category)
    ious = geometry.paired_iou(same_class_xyxy, np.array(label.xyxy))
    return bool((ious >= DUPLICATE_IOU).any())
