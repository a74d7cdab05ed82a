"""What the annotation tools' adapters share: inspecting one image, recording dismissals, and calling the tool."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import httpx

from boxaudit.auditing.backends import BackendSpec, with_policy
from boxaudit.datasets.reading import NOTE_FILE, audited_label_digests
from boxaudit.retrying import RetryingHttp, header_safe, is_transient
from boxaudit_core.corrections.decisions import FILE, Decision, not_rejected, now, read_decisions, record_decision
from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.records import Backend, Label, Proposal, Query
from boxaudit_core.runtime.hashing import digest_of

TOOL_TIMEOUT_SECONDS = 60
# An error message quotes this many characters of a tool's reply.
_QUOTED_CHARACTERS = 300


class Adviser:
    """Gives the proposals that are worth showing in a tool: likely enough, and not rejected before."""

    def __init__(self, backend: Backend, min_score: float, decisions: Path | None) -> None:
        self._backend = backend
        self._min_score = min_score
        self._decisions_file = decisions
        # Changes whenever the model, the policy or the lowest score does.
        self.identity = digest_of(backend.model().identity, min_score)

        # Decisions name an image as the audit did, so a tool's names must be matched to the audit's.
        self._audited_names: set[str] = set()
        if decisions and (decisions.parent / NOTE_FILE).is_file():
            self._audited_names = set(audited_label_digests(decisions.parent))
        stem_counts = Counter(_stem(name) for name in self._audited_names)
        self._name_by_stem = {_stem(name): name for name in self._audited_names if stem_counts[_stem(name)] == 1}

    @classmethod
    @contextmanager
    def open(
        cls, model: str | None, url: str | None, policy: Path | None, min_score: float, decisions: Path | None
    ) -> Iterator["Adviser"]:
        """`decisions` is a file of decisions, or the audit folder that holds one."""
        if (model is None) == (url is None):
            raise BoxauditError("Give either --model or --url.")
        if decisions and decisions.is_dir():
            decisions = decisions / FILE
        with ExitStack() as stack:
            backend = BackendSpec.named(url=url, model=model).open(stack)
            yield cls(with_policy(backend, policy), min_score, decisions)

    def proposals(self, image: bytes, labels: Sequence[Label], name: str, original: str) -> list[Proposal]:
        """Inspect one image. `name` is the tool's name for it, and `original` is the name that the user gave it.

        The proposals name the image as the audit does, if it can be found there.
        """
        (result,) = self._backend.inspect_batch([Query(image, tuple(labels), original)])
        if isinstance(result, BoxauditError):
            raise result
        if name not in self._audited_names:
            name = self._name_by_stem.get(_stem(original), name)
        likely = [replace(proposal, image=name) for proposal in result.proposals if proposal.score >= self._min_score]
        if self._decisions_file is None:
            return likely
        return not_rejected(likely, read_decisions(self._decisions_file))

    @property
    def threshold_note(self) -> str:
        """Goes with every count of proposals, so that a count of 0 is not read as a sign that the labels are right."""
        return f"Suspects that score under {self._min_score:g} are not shown."

    def record(self, dismissed: Sequence[Decision]) -> None:
        """Append the decisions that the file lacks. None is written twice, so one undone in `review` stays undone."""
        file = self._decisions_file
        if file is None or not dismissed:
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        recorded = file.read_bytes() if file.exists() else b""
        for decision in dismissed:
            if f'"{decision.id}"'.encode() not in recorded:
                record_decision(file, replace(decision, at=now()))


def rejection(proposal: Proposal, by: str) -> Decision:
    """A decision that rejects the proposal. It gets its time when it is recorded."""
    # Users' files and tools hold this id, which is how a dismissal is known to have been recorded. It must not change.
    decision_id = digest_of(by, (proposal.image, proposal.type, proposal.category, proposal.xyxy))[:16]
    return Decision(
        id=decision_id,
        by=by,
        at="",
        verdict="reject",
        origin="proposal",
        image=proposal.image,
        type=proposal.type,
        category=proposal.category,
        xyxy=proposal.xyxy,
        annotation_id=proposal.annotation_id,
        position=proposal.position,
    )


def fix_in_words(proposal: Proposal) -> str:
    match proposal.type:
        case "missing":
            return f"Add {proposal.category}."
        case "wrong_class":
            return f"Change it to {proposal.suggestion.category}."
        case "spurious":
            return "Remove it."
        case _:
            return "Split it." if proposal.suggestion.parts else "Move it."


def _stem(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).stem


class ToolApi:
    """A tool's API. Its token comes from an environment variable, to keep it out of process lists and shell history."""

    def __init__(self, host: str, variable: str) -> None:
        self.server = RetryingHttp(host, timeout=TOOL_TIMEOUT_SECONDS)
        self._token_variable = variable
        self.token = header_safe(os.environ.get(variable, ""), variable)
        if not self.token:
            raise ServiceError(f"Set {variable} to your access token.")
        self.server.http.headers["Authorization"] = f"Bearer {self.token}"

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Return the response, whatever its status. A path on another host is refused: it would get the token."""
        if not path.startswith("/") or path.startswith("//"):
            raise ServiceError(f"{path} is not on {self.server.where}.")
        # A POST creates something, so it is sent only once: a lost reply does not mean that nothing was created.
        retry_if = None if method == "POST" else is_transient
        return self.server.request(method, path, retry_if, **options)

    def call(self, method: str, path: str, **options: Any) -> Any:
        """Return the JSON reply, or None if it is empty. Raise ServiceError unless the request succeeded."""
        response = self.send(method, path, **options)
        status = response.status_code
        url = self.server.where + path
        if status == 401:
            raise ServiceError(f"{url} does not accept the token in {self._token_variable}.", status)
        if not response.is_success:
            redacted = response.text.replace(self.token, "...")
            raise ServiceError(f"{url} answered {status}: {redacted[:_QUOTED_CHARACTERS]}", status)
        try:
            return response.json() if response.content else None
        except ValueError as error:
            raise ServiceError(f"{url} did not answer in JSON. Is that the tool's address?", status) from error
