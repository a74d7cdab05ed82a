"""What the adapters share: asking about one image, remembering what was dismissed, and calling the tool."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import httpx

from boxaudit.auditing import backends
from boxaudit.datasets import reading
from boxaudit.retrying import Retrying, passing, secret
from boxaudit_core.corrections.decisions import FILE, Decision, not_rejected, now, read_decisions, record_decision
from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.records import Backend, Label, Proposal, Query
from boxaudit_core.runtime import hashing

MIN_SCORE = 0.5


class Adviser:
    def __init__(self, backend: Backend, min_score: float, decisions: Path | None) -> None:
        self._backend, self._min_score, self._file = backend, min_score, decisions
        self.identity = hashing.digest(ascii((backend.model().identity, min_score)).encode())
        audit = decisions.parent if decisions and (decisions.parent / reading.FILE).is_file() else None
        self._audited = set(reading.noted_labels(audit) if audit else ())
        stems = Counter(map(_stem, self._audited))
        self._by_stem = {_stem(name): name for name in self._audited if stems[_stem(name)] == 1}

    @classmethod
    @contextmanager
    def open(
        cls, model: str | None, url: str | None, policy: Path | None, min_score: float, decisions: Path | None
    ) -> Iterator["Adviser"]:
        file = decisions / FILE if decisions and decisions.is_dir() else decisions
        with ExitStack() as stack:
            yield cls(backends.with_policy(backends.existing(model, url, stack), policy), min_score, file)

    def proposals(self, image: bytes, labels: Sequence[Label], name: str, original: str) -> list[Proposal]:
        """`name` is the tool's for the image, and `original` the user's. Proposals have the name that an audit has."""
        (result,) = self._backend.inspect_batch([Query(image, tuple(labels), original)])
        if isinstance(result, BoxauditError):
            raise result
        name = name if name in self._audited else self._by_stem.get(_stem(original), name)
        likely = [replace(p, image=name) for p in result.proposals if p.score >= self._min_score]
        return not_rejected(likely, read_decisions(self._file)) if self._file else likely

    def record(self, dismissed: Sequence[Decision]) -> None:
        """Once each, so that one which was undone in `review` stays undone."""
        if self._file and dismissed:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            written = self._file.read_bytes() if self._file.exists() else b""
            for decision in (one for one in dismissed if f'"{one.id}"'.encode() not in written):
                record_decision(self._file, replace(decision, at=now()))


def rejection(proposal: Proposal, by: str) -> Decision:
    about = proposal.image, proposal.type, proposal.category, proposal.xyxy
    id = hashing.digest(ascii((by, about)).encode())[:16]
    return Decision(id, by, "", "reject", "proposal", *about, proposal.annotation_id, proposal.position)


def fix_in_words(proposal: Proposal) -> str:
    match proposal.type:
        case "missing":
            return f"Add {proposal.category}."
        case "wrong_class":
            return f"Change it to {proposal.suggestion.category}."
        case "spurious":
            return "Remove it."
    return "Split it." if proposal.suggestion.parts else "Move it."


def _stem(name: str) -> str:
    return PurePosixPath(name.replace("\\", "/")).stem


class Tool:
    """A tool's API. Its token comes from a variable, which keeps it out of process lists and shell history."""

    def __init__(self, host: str, variable: str) -> None:
        self.server, self._variable = Retrying(host, timeout=60), variable
        self.token = secret(os.environ.get(variable, ""), variable)
        if not self.token:
            raise ServiceError(f"Set {variable} to your access token.")
        self.server.http.headers["Authorization"] = f"Bearer {self.token}"

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        if not path.startswith("/") or path.startswith("//"):
            raise ServiceError(f"{path} is not on {self.server.where}.")
        # What creates something is sent once, since a lost reply does not mean that nothing was made.
        return self.server.request(method, path, None if method == "POST" else passing, **options)

    def call(self, method: str, path: str, **options: Any) -> Any:
        response = self.send(method, path, **options)
        status, where = response.status_code, self.server.where + path
        if status == 401:
            raise ServiceError(f"{where} does not accept the token in {self._variable}.", status)
        try:
            if response.is_success:
                return response.json() if response.content else None
        except ValueError as error:
            raise ServiceError(f"{where} did not answer in JSON. Is that the tool's address?", status) from error
        raise ServiceError(f"{where} answered {status}: {response.text.replace(self.token, '...'):.300}", status)
