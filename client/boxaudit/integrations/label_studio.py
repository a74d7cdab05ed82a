"""Label Studio: each saved annotation gets a prediction that holds its suspect boxes, and their fixes.

It asks what has changed. Webhooks are not retried, and by default never go to a private address.
What it has shown, and what was dismissed, is kept in the task's `meta`. It never writes to an annotation.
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
from urllib.parse import unquote, urlsplit

import httpx

from boxaudit.integrations.adviser import Adviser, Tool, rejection
from boxaudit.integrations.label_studio_config import Controls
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

VERSION = "boxaudit"
POLL_SECONDS, PAGE = 1, 100
# Deleting predictions in bulk does not mark their tasks as changed, so now and then every task is looked at.
SWEEP_SECONDS = 600
_FILES = re.compile(r"/(data|storage-data|tasks/\d+/(resolve|presign))/")


class Api(Tool):
    def __init__(self, host: str) -> None:
        super().__init__(host, "LABEL_STUDIO_API_KEY")
        self._personal, self._renew_at = self.token.count(".") == 2, 0.0
        self.server.http.headers["Authorization"] = f"Token {self.token}"

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        """A personal token is exchanged for one that lasts five minutes."""
        if self._personal and time.time() > self._renew_at:
            self.server.http.headers.pop("Authorization", None)
            reply = self.server.request("POST", "/api/token/refresh/", json={"refresh": self.token})
            if not reply.is_success:
                return reply
            self.server.http.headers["Authorization"] = f"Bearer {reply.json()['access']}"
            self._renew_at = time.time() + 120
        return super().send(method, path, **options)


class Connection:
    def __init__(self, api: Api, project: int, adviser: Adviser, folder: Path | None, shown: Progress) -> None:
        self._api, self._project, self._adviser, self._shown = api, project, adviser, shown
        self._local = ImageFinder(images_below(folder) if folder else [])
        self._settings = api.call("GET", f"/api/projects/{project}/")
        self._controls = Controls.of(self._settings["parsed_label_config"])
        self._seen: dict[int, str] = {}
        self.failed: set[tuple[int, str | None]] = set()

    def watch(self) -> None:
        swept = time.monotonic()
        while True:
            time.sleep(POLL_SECONDS)
            try:
                if sweep := time.monotonic() - swept > SWEEP_SECONDS:
                    swept = time.monotonic()
                self.update(sweep)
            except ServiceError as error:
                if error.status in (401, 403):
                    raise
                self._shown.say(f"{error} Trying again.")

    def update(self, everything: bool) -> int:
        """Returns how many tasks it looked at. Newly saved ones go first, also in the middle of a long sweep."""
        listed, polled = list(self._tasks(everything)), time.monotonic()
        self._seen |= {task["id"]: task["updated_at"] for task in listed}
        for done, task in enumerate(listed):
            if everything and time.monotonic() - polled > 5 * POLL_SECONDS:
                self.update(False)
                polled = time.monotonic()
            try:
                if not (everything and self._is_settled(task)):
                    self._attempt(task["id"], everything)
            except ServiceError:
                self._seen |= {left["id"]: "" for left in listed[done:]}
                raise
        return len(listed)

    def _attempt(self, id: int, again: bool) -> None:
        """A task that fails waits for its next edit, or for the next sweep."""
        key = None
        try:
            task = self._api.call("GET", f"/api/tasks/{id}/", params={"resolve_uri": "false"})
            key = self._annotation(task)[1]
            if again or (id, key) not in self.failed:
                self._update(task)
        except (ImageError, ServiceError) as error:
            if isinstance(error, ServiceError) and error.status not in (400, 404, 413, 422, 500):
                raise
            self.failed.add((id, key))
            self._shown.say(f"Task {id} was not checked: {error}")

    def _tasks(self, everything: bool) -> Iterator[Record]:
        """Every task; or else the latest to change, down to a page on which nothing has."""
        order, size = ("tasks:id", PAGE) if everything else ("-tasks:updated_at", 20)
        asked = {
            "project": self._project,
            "page_size": size,
            "query": json.dumps({"ordering": [order]}),
        }
        asked |= {"fields": "all"} if everything else {"include": "id,updated_at"}
        for page in count(1):
            reply = self._api.call("GET", "/api/tasks/", params=asked | {"page": page, "resolve_uri": "false"})
            fresh = [task for task in reply["tasks"] if everything or self._seen.get(task["id"]) != task["updated_at"]]
            yield from fresh
            if not fresh or page * size >= reply["total"]:
                return

    def _is_settled(self, task: Record) -> bool:
        """Whether nothing has happened to the task since it was last scored."""
        state, (_, key) = (task.get("meta") or {}).get(VERSION, {}), self._annotation(task)
        self._adviser.record(DecisionSchema(many=True).load(state.get("dismissed", [])))
        return state.get("key") == key and len(_ours(task)) == bool(state.get("shown"))

    def _annotation(self, task: Record) -> tuple[list[Record] | None, str | None]:
        """The results that stand, and a key that changes whenever the proposals could."""
        if (chosen := export.standing_annotation(task["annotations"])) is None:
            return None, None
        results = task["annotations"][chosen]["result"] or []
        asked = results, task["data"].get(self._controls.data_key), self._adviser.identity
        return results, hashing.digest(json.dumps(asked, sort_keys=True).encode())[:16]

    def _update(self, task: Record) -> None:
        if self._is_settled(task):
            return
        meta, (results, key), schema = task.get("meta") or {}, self._annotation(task), DecisionSchema(many=True)
        state, earlier = meta.get(VERSION, {}), _ours(task)
        # A prediction that is gone was deleted by a reviewer.
        dismissed = schema.load([*state.get("dismissed", []), *([] if earlier else state.get("shown", []))])
        self._adviser.record(dismissed)
        proposals, size_wh = ([], (1, 1)) if results is None else self._inspect(task, results)
        proposals = [p for p in not_rejected(proposals, dismissed) if p.category in self._controls.tag_of]

        def note(key: str | None, shown: Sequence[Proposal]) -> None:
            state = {
                "key": key,
                "shown": _plain([rejection(p, "Label Studio") for p in shown]),
                "dismissed": _plain(dismissed),
            }
            self._api.call("PATCH", f"/api/tasks/{task['id']}/", json={"meta": meta | {VERSION: state}})

        # In this order, a crash between two steps is taken neither for a dismissal nor for the end.
        if earlier or proposals:
            note(None, [])
        for prediction in earlier:
            self._api.call("DELETE", f"/api/predictions/{prediction['id']}/")
        if proposals:
            regions = [
                one for n, p in enumerate(proposals) for one in self._controls.regions(p, size_wh, f"boxaudit{n}")
            ]
            body = {"task": task["id"], "model_version": VERSION, "score": proposals[0].score, "result": regions}
            self._api.call("POST", "/api/predictions/", json=body)
        note(key, proposals)
        if proposals:
            self._make_sortable()
        self._shown.say(f"Task {task['id']}: {len(proposals)} suspect.")

    def _make_sortable(self) -> None:
        """The Data Manager sorts by the project's one model version, which also fills in new annotations.

        It can be set only once there is a prediction of it.
        """
        settings, self._settings = self._settings, self._settings | {"model_version": VERSION}
        if settings["model_version"] == VERSION:
            return
        if settings["model_version"] or settings["total_predictions_number"]:
            self._shown.say(f"To sort by suspicion, make {VERSION} the project's model version, with prelabelling off.")
            return
        changes = {"model_version": VERSION, "show_collab_predictions": False}
        self._api.call("PATCH", f"/api/projects/{self._project}/", json=changes)
        self._shown.say(f"The project's model version is now {VERSION}, so it sorts by suspicion. Prelabelling is off.")

    def _inspect(self, task: Record, results: list[Record]) -> tuple[list[Proposal], Size]:
        address = str(task["data"].get(self._controls.data_key))
        name = urlsplit(address).path
        with suppress(ValueError):
            name = export.image_name({"image": address})
        original = re.sub(export.UPLOAD_PREFIX, "", name)
        (local,) = self._local.find_all([(original, Path())])
        image = images.read_bytes(local) if local else self._download(task["id"], address)
        size_wh = images.read_header(image).size_wh
        labels = [replace(one, xyxy=geometry.scaled(one.xyxy, size_wh)) for one in export.labels_of(results, image)]
        return self._adviser.proposals(image, labels, name, original), size_wh

    def _download(self, task: int, address: str) -> bytes:
        """Uploads, local files, and cloud storage that Label Studio proxies."""
        path = address.removeprefix(self._api.server.where)
        if urlsplit(path).scheme not in ("", "http", "https"):
            path = self._api.call("GET", f"/api/tasks/{task}/")["data"][self._controls.data_key]
        url = urlsplit(path.removeprefix(self._api.server.where))
        # Only where files are served: a task's data must not steer the token to the API.
        served = not url.netloc and _FILES.match(url.path) and ".." not in unquote(url.path)
        if served and (response := self._api.send("GET", url.geturl())).is_success:
            return response.content
        raise ImageError("Label Studio does not serve its image itself. Name a folder that holds it with --images.")


def _plain(decisions: Sequence[Decision]) -> list[Record]:
    return [
        {name: value for name, value in DecisionSchema().dump(one).items() if value is not None} for one in decisions
    ]


def _ours(task: Record) -> list[Record]:
    return [prediction for prediction in task["predictions"] if prediction["model_version"] == VERSION]


def connect(host: str, project: int, images: Path | None, once: bool, **advice: Any) -> int:
    api, shown = Api(host), Progress(True)
    api.call("GET", f"/api/projects/{project}/")
    with Adviser.open(**advice) as adviser:
        connection = Connection(api, project, adviser, images, shown)
        shown.say(f"Connected to project {project}, with {connection.update(everything=True):,} tasks.")
        if not once:
            shown.say("Watching for saved annotations. Ctrl+C stops.")
            connection.watch()
    return 2 if connection.failed else 0
