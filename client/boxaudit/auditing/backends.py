"""Chooses and opens the backend that answers a command's queries: a service, or a model in this process."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from boxaudit import extras
from boxaudit.auditing import modelling
from boxaudit.client import Client
from boxaudit_core.corrections.policy import Policy, WithPolicy
from boxaudit_core.errors import BoxauditError
from boxaudit_core.records import Backend
from boxaudit_engine.inspector import Inspector
from boxaudit_engine.model import fitting
from boxaudit_engine.model.detector_spec import DetectorSpec
from boxaudit_engine.model.model import Model

# Makes a model on a dataset: it calibrates the user's detector, or fits a detector too if it is given None.
Fit = Callable[[DetectorSpec | None], Model]


@dataclass(frozen=True)
class BackendSpec:
    """What the user's options name: a service, a model folder, a detector of their own, or nothing."""

    url: str | None = None
    folder: Path | None = None
    detector: DetectorSpec | None = None

    @classmethod
    def named(
        cls,
        *,
        url: str | None = None,
        model: str | Path | None = None,
        checkpoint: str | Path | None = None,
        predictions: str | Path | None = None,
        prediction_names: str | Path | None = None,
        class_map: Mapping[str, str] | None = None,
    ) -> "BackendSpec":
        """Check the options. This is quick: it loads no weights and contacts no service."""
        detector = DetectorSpec.named(model, checkpoint, predictions, prediction_names, class_map)
        folder = Path(model) if model is not None and detector is None else None
        return cls(url=url, folder=folder, detector=detector)

    def open(self, stack: ExitStack, *, fit: Fit | None = None, single_pass: bool = False) -> Backend:
        """Connect to the service, or get the model ready.

        Args:
            stack: Closes the connection to a service.
            fit: Called if there is neither a service nor a model folder. Without it, a detector stays uncalibrated.
            single_pass: Load a model folder for one pass over a dataset: with no warm-up, and with features cached
                on disk. Otherwise it is warmed up, and keeps nothing on disk.
        """
        if self.url is not None:
            return stack.enter_context(Client(self.url))
        if self.folder is None and fit is not None:
            return Inspector(fit(self.detector))
        if self.folder is not None and single_pass:
            return Inspector(modelling.load_with_feature_cache(self.folder))
        with self.as_model_folder() as folder:
            return Inspector.load(folder)

    @contextmanager
    def as_model_folder(self) -> Iterator[Path]:
        """Yield the model folder, or a temporary one that holds the user's detector, uncalibrated."""
        if self.folder is not None:
            modelling.require_extra_for(self.folder)
            yield self.folder
        elif self.detector is not None:
            extras.require_detector(self.detector.kind)
            with TemporaryDirectory(prefix="boxaudit-") as scratch:
                folder = Path(scratch, "model")
                fitting.adopt(self.detector.open(None), None).save(folder)
                yield folder
        else:
            raise BoxauditError("Give a model folder or a detector.")


def with_policy(backend: Backend, policy: str | Path | None, dataset_classes: Iterable[str] = ()) -> Backend:
    """Filter the backend's proposals by the policy file, which may name the model's classes and the dataset's."""
    if policy is None:
        return backend
    labelling_policy = Policy.read(Path(policy))
    model_classes = [quality.name for quality in backend.model().classes]
    labelling_policy.require_classes([*dataset_classes, *model_classes])
    return WithPolicy(backend, labelling_policy)
