"""A closer look, for objects that people leave out because they are small, hidden or cut off.

The canvas is sized for the labelled objects, and the heads learn the others as background. On a larger canvas the
same heads see some of them. If a sample shows that, a copy of each head is fine-tuned there by self-training: its
own surest finds become labels, and its doubtful ones stop being background.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.backbones.canvas import Canvas
from boxaudit_engine.evidence import Detector, Targets
from boxaudit_engine.labelling import Example
from boxaudit_engine.methods.calibrated.scorer import Scorer
from boxaudit_engine.methods.suspects import Suspect
from boxaudit_engine.model.calibrating import unexcused_suspects
from boxaudit_engine.model.folds import FOLDS

if TYPE_CHECKING:
    from boxaudit_engine.detectors.fitted.detector import FittedDetector

# A closer look pays if, in a sample of this many images, it gives more unlabelled objects at least this score than
# the usual view alone does: by at least this number, and by this share of the sample's labels.
SAMPLE_IMAGES = 80
MIN_FIND_SCORE = 0.3
MIN_FINDS = 8
MIN_FIND_SHARE = 0.05
# In self-training, an unlabelled object becomes a label from the first score, and is ignored from the second.
PSEUDO_LABEL_SCORE = 0.17
IGNORED_SCORE = 0.012
# The most images that each head is fine-tuned on.
MAX_TRAINING_IMAGES = 700


def with_closer_look(
    detector: "FittedDetector",
    canvas: Canvas,
    scorer: Scorer,
    examples: Sequence[Example],
    seed: int,
    progress: Progress,
) -> "FittedDetector":
    """The detector with a closer look, or as it is if that would not pay."""
    closer_canvas = canvas.closer()
    if closer_canvas is None:
        return detector
    untuned = detector.looking_closer(closer_canvas)
    # By content, so that the same images are drawn after an edit, and their features are still cached.
    examples = sorted(examples, key=lambda example: example.image.digest)
    if not _pays(detector, untuned, scorer, examples[:SAMPLE_IMAGES], progress):
        return detector

    progress.say("A closer look finds objects that have no label, so every image will get one.")
    # Each head labels its own training images, so that nothing learned from a fold reaches the head that judges it.
    training_sets: list[list[Example]] = [[] for _ in range(FOLDS)]
    for example in progress.over(examples[: MAX_TRAINING_IMAGES * FOLDS // (FOLDS - 1)], "Looking closer"):
        for fold, training_set in enumerate(training_sets):
            if fold != example.fold:
                training_set.append(_pseudo_labelled(example, _unlabelled_objects(untuned, scorer, example, fold)))
    return detector.with_tuned_closer_heads(closer_canvas, training_sets, seed, progress)


def _pays(
    usual: Detector, looking_closer: Detector, scorer: Scorer, sample: Sequence[Example], progress: Progress
) -> bool:
    def count_finds(detector: Detector, example: Example) -> int:
        objects = _unlabelled_objects(detector, scorer, example, example.fold)
        return sum(suspect.score >= MIN_FIND_SCORE for suspect in objects)

    finds = 0
    for example in progress.over(sample, "Trying a closer look"):
        finds += count_finds(looking_closer, example) - count_finds(usual, example)
    labels = sum(len(example.labelling.targets) for example in sample)
    return finds >= max(MIN_FINDS, MIN_FIND_SHARE * labels)


def _unlabelled_objects(detector: Detector, scorer: Scorer, example: Example, fold: int) -> list[Suspect]:
    """The objects that the head of `fold` finds in either view, and that need a label."""
    return [suspect for suspect in unexcused_suspects(detector, scorer, example, fold) if suspect.target is None]


def _pseudo_labelled(example: Example, objects: Sequence[Suspect]) -> Example:
    adopted = _as_targets([suspect for suspect in objects if suspect.score >= PSEUDO_LABEL_SCORE])
    ignored = _as_targets([suspect for suspect in objects if IGNORED_SCORE <= suspect.score < PSEUDO_LABEL_SCORE])
    labelling = example.labelling
    exempt = np.concatenate([labelling.exempt, ignored.xyxy])
    return replace(example, labelling=replace(labelling, targets=labelling.targets + adopted, exempt=exempt))


def _as_targets(objects: Sequence[Suspect]) -> Targets:
    classes = np.array([suspect.predicted_class for suspect in objects], dtype=np.int64)
    return Targets(geometry.stack(suspect.boxes[0] for suspect in objects), classes)
