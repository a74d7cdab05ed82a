"""Where an audit's errors lie: by class, object size, split and tag. Errors are sums of probabilities."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from boxaudit_core.geometry import Box
from boxaudit_core.records import Dataset, Label, Proposal, Report, Sample, Tags
from boxaudit_core.runtime.gc import no_garbage_collection
from boxaudit_core.statistics import intervals

# COCO's, by area in pixels.
SMALL, LARGE = 32**2, 96**2
# A tag with more values than this is a name or a time, not a kind.
MAX_VALUES = 100


@dataclass(frozen=True)
class Slice:
    by: str
    value: str
    estimate: intervals.Estimate


@no_garbage_collection()
def slices(report: Report, dataset: Dataset) -> list[Slice]:
    """Within each way of slicing, the worst comes first."""
    checked, proposals_of = {image.image for image in report.images}, defaultdict(list)
    for proposal in report.proposals:
        proposals_of[proposal.image].append(proposal)
    counts: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for sample in (sample for sample in dataset.samples if sample.name in checked):
        labels, errors = defaultdict[tuple[str, str], float](float), defaultdict[tuple[str, str], float](float)
        for tags, label, error in _items(sample, proposals_of[sample.name], report.summary.unchecked_classes):
            for tag in tags:
                labels[tag] += label
                errors[tag] += error
        for (by, value), count in labels.items():
            counts[by][value].append((count, errors[by, value]))
    found = []
    for by, values in counts.items():
        if len(values) > 1 and (by == "class" or len(values) <= MAX_VALUES):
            own = [Slice(by, value, made) for value, images in values.items() if (made := intervals.estimate(images))]
            found += sorted(own, key=lambda one: -one.estimate.rate)
    return found


def _items(
    sample: Sample, proposals: Sequence[Proposal], unchecked: Sequence[str]
) -> Iterator[tuple[Tags, float, float]]:
    """The slices of each label and each found object, how much of a label it is, and how much of an error."""
    common = (*([("split", sample.split)] if sample.split else []), *_marked(sample.tags))

    def tags(category: str, xyxy: Box, own: Tags) -> Tags:
        area = (xyxy[2] - xyxy[0]) * (xyxy[3] - xyxy[1])
        size = "small" if area < SMALL else "medium" if area < LARGE else "large"
        return ("class", category), ("size", size), *(dict((*common, *_marked(own))).items() if own else common)

    wrong = {proposal.position: proposal.score for proposal in proposals}
    for position, label in enumerate(sample.labels):
        if _is_judged(label, unchecked):
            yield tags(label.category, label.xyxy, label.tags), 1, wrong.get(position, 0)
    # A missing label has the tags that all others of its image share, such as their annotator.
    shared = tuple(set.intersection(*(set(label.tags) for label in sample.labels))) if sample.labels else ()
    for found in (proposal for proposal in proposals if proposal.position is None):
        yield tags(found.category, found.xyxy, tuple(sorted(shared))), found.score, found.score


def judged_counts(report: Report, dataset: Dataset) -> dict[str, int]:
    """For each image that was checked, how many of its labels the model judged."""
    checked, unchecked = {image.image for image in report.images}, report.summary.unchecked_classes
    return {s.name: sum(_is_judged(one, unchecked) for one in s.labels) for s in dataset.samples if s.name in checked}


def _is_judged(label: Label, unchecked: Sequence[str]) -> bool:
    return not (label.crowd or label.difficult or label.fault or label.category in unchecked)


def _marked(tags: Tags) -> Tags:
    return tuple((f"tag {name}", value) for name, value in tags)


def confusions(proposals: Sequence[Proposal]) -> list[tuple[str, str, float]]:
    """The class given, the class seen, and how often; most often first."""
    counts: Counter[tuple[str, str]] = Counter()
    for proposal in proposals:
        if proposal.type == "wrong_class":
            counts.update({(proposal.category, proposal.suggestion.category or ""): proposal.score})
    return [(given, seen, round(count, 1)) for (given, seen), count in counts.most_common() if count >= 1]
