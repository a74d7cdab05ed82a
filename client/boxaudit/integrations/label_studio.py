"""Label Studio: each saved annotation gets a prediction that holds its suspect boxes and their fixes.

The adapter polls for changes, because Label Studio's webhooks are not retried, and by default never go to a private
address. It never writes to an annotation. It keeps its state in each task's `meta`, under "boxaudit":

    key        a hash of what was last checked, or null while the prediction is being replaced
    shown      the proposals in the prediction, each as the decision that dismissing it would record
    dismissed  the decisions for proposals that a reviewer has dismissed
"""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from boxaudit.integrations.adviser import Adviser, rejection
from boxaudit.integrations.label_studio_api import LabelStudioApi
from boxaudit.integrations.label_studio_config import LabellingConfig
from boxaudit_core import geometry, images
from boxaudit_core.corrections.decisions import Decision, DecisionSchema, not_rejected
from boxaudit_core.errors import ImageError, ServiceError
from boxaudit_core.formats import label_studio as export
from boxaudit_core.formats.files import images_below
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.formats.label_studio import Record
from boxaudit_core.geometry import Size
from boxaudit_core.records import Proposal
from boxaudit_core.runtime import hashing
from boxaudit_core.runtime.progress import Progress

MODEL_VERSION = "boxaudit"
META_KEY = "boxaudit"

# A poll checks the tasks that have changed.
POLL_SECONDS = 1
POLL_PAGE_SIZE = 20
# A sweep checks every task. It is needed because deleting predictions in bulk does not mark their tasks as changed.
SWEEP_SECONDS = 600
SWEEP_PAGE_SIZE = 100
# A long sweep pauses this often for a poll, so that newly saved tasks do not wait for it to end.
POLL_SECONDS_IN_SWEEP = 5

# These HTTP statuses are taken to concern one task, and not the whole server.
_TASK_ERRORS = (400, 404, 413, 422, 500)
_TOKEN_ERRORS = (401, 403)


def connect(host: str, project: int, images: Path | None, once: bool, **adviser_options: Any) -> int:
    """Check every task, and then watch for changes unless `once`. Return the exit status.

    `images` is a folder with copies of the images that Label Studio does not serve itself.
    """
    api = LabelStudioApi(host)
    progress = Progress(True)
    # A wrong address, token or project should fail before a model is loaded.
    api.call("GET", f"/api/projects/{project}/")
    with Adviser.open(**adviser_options) as adviser:
        watcher = ProjectWatcher(api, project, adviser, images, progress)
        task_count = watcher.update(sweep=True)
        progress.say(f"Connected to project {project}, with {task_count:,} tasks.")
        if not once:
            progress.say("Watching for saved annotations. Ctrl+C stops.")
            watcher.watch()
    return 2 if watcher.failures else 0


class ProjectWatcher:
    """Keeps the predictions of one project in step with its annotations."""

    def __init__(
        self, api: LabelStudioApi, project_id: int, adviser: Adviser, image_folder: Path | None, progress: Progress
    ) -> None:
        self._api = api
        self._project_id = project_id
        self._adviser = adviser
        self._progress = progress
        self._local_images = ImageFinder(images_below(image_folder) if image_folder else [])
        self._settings = api.call("GET", f"/api/projects/{project_id}/")
        self._config = LabellingConfig.parse(self._settings["parsed_label_config"])
        # By task id, its `updated_at` when it was last listed.
        self._updated_at: dict[int, str] = {}
        # The id and the annotation key of each task that could not be checked.
        self.failures: set[tuple[int, str | None]] = set()

    def watch(self) -> None:
        """Poll until interrupted, or until the token is refused."""
        last_sweep = time.monotonic()
        while True:
            time.sleep(POLL_SECONDS)
            sweep = time.monotonic() - last_sweep > SWEEP_SECONDS
            if sweep:
                last_sweep = time.monotonic()
            try:
                self.update(sweep)
            except ServiceError as error:
                if error.status in _TOKEN_ERRORS:
                    raise
                self._progress.say(f"{error} Trying again.")

    def update(self, sweep: bool) -> int:
        """Check the tasks that have changed, or all of them in a sweep. Return how many were listed."""
        tasks = list(self._list_tasks(sweep))
        for task in tasks:
            self._updated_at[task["id"]] = task["updated_at"]

        last_poll = time.monotonic()
        for index, task in enumerate(tasks):
            if sweep and time.monotonic() - last_poll > POLL_SECONDS_IN_SWEEP:
                self.update(sweep=False)
                last_poll = time.monotonic()
            try:
                # A sweep lists whole tasks, so those that are up to date need no further request.
                if sweep:
                    self._record_dismissals(task)
                    if self._is_up_to_date(task):
                        continue
                self._check_task(task["id"], retry_failed=sweep)
            except ServiceError:
                # The next poll takes the tasks that were not reached as changed.
                for unchecked in tasks[index:]:
                    self._updated_at[unchecked["id"]] = ""
                raise
        return len(tasks)

    def _list_tasks(self, sweep: bool) -> Iterator[Record]:
        """Yield every task in a sweep. Otherwise yield changed tasks, latest first, until a page has none."""
        if sweep:
            page_size = SWEEP_PAGE_SIZE
            ordering = "tasks:id"
            fields = {"fields": "all"}
        else:
            page_size = POLL_PAGE_SIZE
            ordering = "-tasks:updated_at"
            fields = {"include": "id,updated_at"}
        params = {
            "project": self._project_id,
            "page_size": page_size,
            "query": json.dumps({"ordering": [ordering]}),
            "resolve_uri": "false",
            **fields,
        }
        for page in count(1):
            reply = self._api.call("GET", "/api/tasks/", params=params | {"page": page})
            tasks = reply["tasks"]
            if not sweep:
                tasks = [task for task in tasks if self._updated_at.get(task["id"]) != task["updated_at"]]
            yield from tasks
            if not tasks or page * page_size >= reply["total"]:
                return

    def _check_task(self, task_id: int, retry_failed: bool) -> None:
        """Fetch a task and bring its prediction up to date. One that fails waits for an edit or the next sweep."""
        key = None
        try:
            task = self._api.call("GET", f"/api/tasks/{task_id}/", params={"resolve_uri": "false"})
            key = self._annotation_key(task)
            if (task_id, key) in self.failures and not retry_failed:
                return
            self._record_dismissals(task)
            if not self._is_up_to_date(task):
                self._refresh(task)
        except (ImageError, ServiceError) as error:
            if isinstance(error, ServiceError) and error.status not in _TASK_ERRORS:
                raise
            self.failures.add((task_id, key))
            self._progress.say(f"Task {task_id} was not checked: {error}")

    def _record_dismissals(self, task: Record) -> None:
        """Copy the task's dismissals to the decisions file, which may be newer than they are."""
        self._adviser.record(_load_decisions(_state(task).get("dismissed", [])))

    def _is_up_to_date(self, task: Record) -> bool:
        """Whether the annotation is the one that was last checked, and the prediction is as it was left."""
        state = _state(task)
        expected_predictions = 1 if state.get("shown") else 0
        same_annotation = state.get("key") == self._annotation_key(task)
        return same_annotation and len(_boxaudit_predictions(task)) == expected_predictions

    def _annotation_key(self, task: Record) -> str | None:
        """A hash of all that the proposals depend on. Tasks store it, so it must stay the same across versions."""
        results = _annotation_results(task)
        if results is None:
            return None
        inputs = [results, task["data"].get(self._config.data_key), self._adviser.identity]
        return hashing.digest(json.dumps(inputs, sort_keys=True).encode())[:16]

    def _refresh(self, task: Record) -> None:
        """Inspect the task's annotation, and replace its prediction."""
        old_predictions = _boxaudit_predictions(task)
        dismissed = _dismissals(task)
        self._adviser.record(dismissed)

        proposals: list[Proposal] = []
        regions: list[Record] = []
        results = _annotation_results(task)
        if results is not None:
            proposals, size_wh = self._inspect(task, results)
            proposals = not_rejected(proposals, dismissed)
            proposals = [proposal for proposal in proposals if proposal.category in self._config.tag_by_class]
            for number, proposal in enumerate(proposals):
                regions.extend(self._config.regions(proposal, size_wh, id_prefix=f"boxaudit{number}"))

        # The state is cleared first and written last. After a crash in between, the task is therefore checked again,
        # and its deleted prediction is not mistaken for a dismissal.
        if old_predictions or proposals:
            self._save_state(task, key=None, proposals=[], dismissed=dismissed)
        for prediction in old_predictions:
            self._api.call("DELETE", f"/api/predictions/{prediction['id']}/")
        if proposals:
            body = {"task": task["id"], "model_version": MODEL_VERSION, "score": proposals[0].score, "result": regions}
            self._api.call("POST", "/api/predictions/", json=body)
        self._save_state(task, key=self._annotation_key(task), proposals=proposals, dismissed=dismissed)

        if proposals:
            self._enable_sorting_by_score()
        if results is None:
            self._progress.say(f"Task {task['id']} has no annotation to check.")
        else:
            self._progress.say(f"Task {task['id']}: {len(proposals)} shown. {self._adviser.threshold_note}")

    def _inspect(self, task: Record, results: list[Record]) -> tuple[list[Proposal], Size]:
        """Return the proposals for an annotation's results, and the size of the image."""
        address = str(task["data"].get(self._config.data_key))
        name = urlsplit(address).path
        with suppress(ValueError):
            name = export.image_name({"image": address})
        original_name = re.sub(export.UPLOAD_PREFIX, "", name)

        (local_file,) = self._local_images.find_all([(original_name, Path())])
        if local_file:
            image = images.read_bytes(local_file)
        else:
            image = self._api.download_image(task["id"], self._config.data_key, address)

        size_wh = images.read_header(image).size_wh
        normalised_labels = export.labels_of(results, image)
        labels = [replace(label, xyxy=geometry.scaled(label.xyxy, size_wh)) for label in normalised_labels]
        return self._adviser.proposals(image, labels, name, original_name), size_wh

    def _save_state(
        self, task: Record, key: str | None, proposals: Sequence[Proposal], dismissed: Sequence[Decision]
    ) -> None:
        state = {
            "key": key,
            "shown": [_dump_decision(rejection(proposal, "Label Studio")) for proposal in proposals],
            "dismissed": [_dump_decision(decision) for decision in dismissed],
        }
        meta = task.get("meta") or {}
        self._api.call("PATCH", f"/api/tasks/{task['id']}/", json={"meta": meta | {META_KEY: state}})

    def _enable_sorting_by_score(self) -> None:
        """Make boxaudit the project's model version, unless the project has a model or predictions of its own.

        The Data Manager sorts by the scores of that one version. Its predictions would also fill in new annotations,
        so prelabelling is turned off. A version can be set only once it has a prediction.
        """
        model_version = self._settings["model_version"]
        if model_version == MODEL_VERSION:
            return
        # Whatever happens below happens only once.
        self._settings["model_version"] = MODEL_VERSION
        if model_version or self._settings["total_predictions_number"]:
            self._progress.say(
                f"To sort by suspicion, make {MODEL_VERSION} the project's model version, with prelabelling off."
            )
            return
        changes = {"model_version": MODEL_VERSION, "show_collab_predictions": False}
        self._api.call("PATCH", f"/api/projects/{self._project_id}/", json=changes)
        self._progress.say(
            f"The project's model version is now {MODEL_VERSION}, so it sorts by suspicion. Prelabelling is off."
        )


def _state(task: Record) -> Record:
    meta = task.get("meta") or {}
    return meta.get(META_KEY, {})


def _annotation_results(task: Record) -> list[Record] | None:
    """The results of the ground-truth annotation, or else of the latest. None if the task is not labelled."""
    index = export.preferred_annotation(task["annotations"])
    if index is None:
        return None
    return task["annotations"][index]["result"] or []


def _boxaudit_predictions(task: Record) -> list[Record]:
    return [prediction for prediction in task["predictions"] if prediction["model_version"] == MODEL_VERSION]


def _dismissals(task: Record) -> list[Decision]:
    """The earlier dismissals, and all that was shown if a reviewer has since deleted the prediction."""
    state = _state(task)
    records = list(state.get("dismissed", []))
    if not _boxaudit_predictions(task):
        records.extend(state.get("shown", []))
    return _load_decisions(records)


def _load_decisions(records: list[Record]) -> list[Decision]:
    return DecisionSchema(many=True).load(records)


def _dump_decision(decision: Decision) -> Record:
    return {name: value for name, value in DecisionSchema().dump(decision).items() if value is not None}
