"""Breaks an audit's error rate down by class, object size, split and tag.

Errors are counted as expected values: a proposal with a probability of 0.3 is 0.3 of an error.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from boxaudit_core.geometry import Box
from boxaudit_core.records import Dataset, Label, Proposal, Report, Sample, Tags
from boxaudit_core.records.report import error_range
from boxaudit_core.runtime.gc import no_garbage_collection
from boxaudit_core.statistics import intervals

# COCO's limits between small, medium and large objects, in square pixels.
MIN_MEDIUM_AREA = 32**2
MIN_LARGE_AREA = 96**2
# A tag with more values than this is something like a name or a timestamp, which is no use to slice by.
MAX_TAG_VALUES = 100

# What is sliced by, and the value, such as ("size", "small").
_SliceKey = tuple[str, str]


@dataclass(frozen=True)
class Slice:
    """The error rate among the labels for which `by` ("class", "size", "split" or "tag NAME") has that value."""

    by: str
    value: str
    estimate: intervals.Estimate

    @property
    def rate_range(self) -> tuple[float, float]:
        """The plausible error rates. For a small slice, the confidence interval may be wider, and then counts too."""
        low, high = rate_range(self.estimate.errors, self.estimate.labels)
        return min(low, self.estimate.low), max(high, self.estimate.high)


def rate_range(errors: float, labels: float) -> tuple[float, float]:
    """The plausible error rates among that many labels, where the model's probabilities sum to `errors`."""
    if labels <= 0:
        return 0.0, 1.0
    fewest, most = error_range(errors, labels)
    return fewest / labels, min(most / labels, 1.0)


@no_garbage_collection()
def slices(report: Report, dataset: Dataset) -> list[Slice]:
    """Estimate the error rate of every slice. Within each way of slicing, the highest rate comes first."""
    all_slices = []
    for by, counts_by_value in _count_per_image(report, dataset).items():
        has_too_many_values = by != "class" and len(counts_by_value) > MAX_TAG_VALUES
        if len(counts_by_value) < 2 or has_too_many_values:
            continue
        estimated = []
        for value, counts in counts_by_value.items():
            estimate = intervals.estimate(counts)
            if estimate is not None:
                estimated.append(Slice(by=by, value=value, estimate=estimate))
        all_slices += sorted(estimated, key=lambda entry: entry.estimate.rate, reverse=True)
    return all_slices


def _count_per_image(report: Report, dataset: Dataset) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """Count labels and errors. `result[by][value]` has a pair (labels, errors) for each image in that slice."""
    checked_images = {image.image for image in report.images}
    proposals_by_image = defaultdict(list)
    for proposal in report.proposals:
        proposals_by_image[proposal.image].append(proposal)

    counts: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for sample in dataset.samples:
        if sample.name not in checked_images:
            continue
        labels: dict[_SliceKey, float] = defaultdict(float)
        errors: dict[_SliceKey, float] = defaultdict(float)
        objects = _weighted_objects(sample, proposals_by_image[sample.name], report.summary.unchecked_classes)
        for keys, label_weight, error_weight in objects:
            for key in keys:
                labels[key] += label_weight
                errors[key] += error_weight
        for (by, value), label_count in labels.items():
            counts[by][value].append((label_count, errors[by, value]))
    return counts


def _weighted_objects(
    sample: Sample, proposals: Sequence[Proposal], unchecked_classes: Sequence[str]
) -> Iterator[tuple[list[_SliceKey], float, float]]:
    """For each judged label and each missing label, yield its slices and how much it counts as a label and an error."""
    image_keys = _tag_keys(sample.tags)
    if sample.split:
        image_keys.insert(0, ("split", sample.split))

    score_by_position = {proposal.position: proposal.score for proposal in proposals}
    for position, label in enumerate(sample.labels):
        if _is_judged(label, unchecked_classes):
            keys = _object_keys(label.category, label.xyxy, label.tags, image_keys)
            yield keys, 1, score_by_position.get(position, 0)

    # A missing label gets the tags that all labels of its image share, such as their annotator.
    shared_tags = _shared_tags(sample.labels)
    for proposal in proposals:
        if proposal.position is None:
            keys = _object_keys(proposal.category, proposal.xyxy, shared_tags, image_keys)
            yield keys, proposal.score, proposal.score


def _object_keys(category: str, xyxy: Box, tags: Tags, image_keys: list[_SliceKey]) -> list[_SliceKey]:
    """The slices that one object is in. Its own tags override its image's tags of the same name."""
    keys = [("class", category), ("size", _size_name(xyxy))]
    if tags:
        keys += dict(image_keys + _tag_keys(tags)).items()
    else:
        keys += image_keys
    return keys


def _size_name(xyxy: Box) -> str:
    x1, y1, x2, y2 = xyxy
    area = (x2 - x1) * (y2 - y1)
    if area < MIN_MEDIUM_AREA:
        return "small"
    if area < MIN_LARGE_AREA:
        return "medium"
    return "large"


def _tag_keys(tags: Tags) -> list[_SliceKey]:
    return [(f"tag {name}", value) for name, value in tags]


def _shared_tags(labels: Sequence[Label]) -> Tags:
    if not labels:
        return ()
    tag_sets = [set(label.tags) for label in labels]
    return tuple(sorted(set.intersection(*tag_sets)))


def _is_judged(label: Label, unchecked_classes: Sequence[str]) -> bool:
    return not (label.crowd or label.difficult or label.fault or label.category in unchecked_classes)


def judged_counts(report: Report, dataset: Dataset) -> dict[str, int]:
    """For each image that was checked, how many of its labels the model judged."""
    checked_images = {image.image for image in report.images}
    unchecked_classes = report.summary.unchecked_classes
    return {
        sample.name: sum(_is_judged(label, unchecked_classes) for label in sample.labels)
        for sample in dataset.samples
        if sample.name in checked_images
    }


def confusions(proposals: Sequence[Proposal]) -> list[tuple[str, str, float]]:
    """List (labelled class, predicted class, expected count), most frequent first, down to a count of 1."""
    counts: dict[tuple[str, str], float] = defaultdict(float)
    for proposal in proposals:
        if proposal.type == "wrong_class":
            counts[proposal.category, proposal.suggestion.category or ""] += proposal.score
    by_frequency = sorted(counts.items(), key=lambda item: item[1], reverse=True)
    return [(labelled, predicted, round(count, 1)) for (labelled, predicted), count in by_frequency if count >= 1]
