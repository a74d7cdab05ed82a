"""Presents the runs of a report: a sentence that names each, and pictures of a few of its labels."""

from dataclasses import dataclass

import numpy as np

from boxaudit.reports.pictures import PICTURE_THREADS, Picture, proposal_picture
from boxaudit_core.records import Dataset, Proposal, Report, Run
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.runtime.progress import counted

# Only the largest runs get pictures, which keeps the page small enough to mail.
RUNS_PICTURED = 8
PICTURES_PER_RUN = 4


@dataclass(frozen=True)
class RunCard:
    """What a page shows of a run. `examples` are the name of an image, and a crop of one of the run's labels in it."""

    run: Run
    sentence: str
    examples: list[tuple[str, Picture]]


def describe_run(run: Run) -> str:
    """Such as "12 labels of tea look like coffee, in 4 images from 07.jpg to 10.jpg."."""
    mistake = f"{run.labels:,} labels of {run.category} look like {run.predicted}"
    return f"{mistake}, in {_describe_images(run)}."


def _describe_images(run: Run) -> str:
    images = counted(len(run.images), "image")
    if run.by == "folder":
        return f"{images} in the top folder" if run.value == "." else f"{images} in the folder {run.value}"
    if run.by.startswith("tag "):
        return f"{images} where {run.by.removeprefix('tag ')} is {run.value}"
    if len(run.images) == 1:
        return f"the image {run.images[0]}"
    return f"{images} from {run.images[0]} to {run.images[-1]}"


def run_cards(report: Report, dataset: Dataset) -> list[RunCard]:
    """A card for each run, largest first."""
    samples = {sample.name: sample for sample in dataset.samples}

    def picture_of(proposal: Proposal) -> Picture | None:
        return proposal_picture(proposal, samples[proposal.image])

    cards = []
    for index, run in enumerate(report.runs):
        proposals = _example_proposals(run, report) if index < RUNS_PICTURED else []
        pictures = parallel_map(picture_of, proposals, PICTURE_THREADS)
        examples = [(proposal.image, picture) for proposal, picture in zip(proposals, pictures, strict=True) if picture]
        cards.append(RunCard(run=run, sentence=describe_run(run), examples=examples))
    return cards


def _example_proposals(run: Run, report: Report) -> list[Proposal]:
    """A few of the run's proposals, spread evenly from its first image to its last, so that its ends can be judged."""
    place_of = {name: place for place, name in enumerate(run.images)}
    members = [
        proposal
        for proposal in report.queue("wrong_class")
        if proposal.image in place_of
        and proposal.category == run.category
        and proposal.suggestion.category == run.predicted
    ]
    # The run's images may also hold weaker suspects of the same mistake, which are not in it.
    members = members[: run.labels]
    members.sort(key=lambda proposal: place_of[proposal.image])
    picks = np.linspace(0, len(members) - 1, min(PICTURES_PER_RUN, len(members)))
    return [members[round(pick)] for pick in picks]
