"""The REST client."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import httpx

from boxaudit.retrying import RETRY_SECONDS, Retrying, passing, secret
from boxaudit_core import images, protocol
from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.records import DEFAULT_METHOD, Inspection, Method, ModelInfo, Query, codec, schemas
from boxaudit_core.runtime.parallel import parallel_map

BATCH, CONCURRENCY = 8, 2


def keys_in(text: str) -> list[str]:
    return [secret(key, "An API key") for key in text.replace(",", " ").split()]


class Client:
    """`timeout` is for each attempt, and `retry_seconds` for all that follow a failed one."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float = 300,
        retry_seconds: float = RETRY_SECONDS,
        concurrency: int = CONCURRENCY,
    ) -> None:
        self._service, self._concurrency = Retrying(url, timeout, retry_seconds), concurrency
        if keys := keys_in(os.environ.get("BOXAUDIT_API_KEY", "") if api_key is None else api_key):
            self._service.http.headers["Authorization"] = f"Bearer {keys[0]}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._service.http.close()

    def ready(self) -> bool:
        try:
            return bool(self._call("GET", "/readyz", "ready", again_if=None)["ready"])
        except ServiceError:
            return False

    def model(self) -> ModelInfo:
        return schemas.ModelInfoSchema().load(self._call("GET", "/v1/model", "classes"))

    def inspect(
        self,
        image: str | Path | bytes,
        annotations: Sequence[Mapping[str, Any]],
        *,
        name: str | None = None,
        method: Method = DEFAULT_METHOD,
        thresholds: Mapping[str, float] | None = None,
    ) -> Inspection:
        """`image` is a file or its bytes. An annotation is {"id", "category", "bbox": [x, y, w, h]}."""
        if not isinstance(image, bytes):
            name = Path(image).name if name is None else name
            image = images.read_bytes(Path(image))
        # `tolist` takes care of numpy's and torch's numbers and arrays.
        form = {
            "annotations": json.dumps(annotations, default=lambda v: v.tolist()),
            "name": name or "",
            "method": method,
            "thresholds": json.dumps(thresholds or {}),
        }
        reply = self._call("POST", "/v1/inspect", "proposals", data=form, files={"image": ("image", image)})
        return codec.read_inspection(reply)

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        """One result for each query, in order. A query that is refused gives its error in its place."""
        batches = [queries[start : start + BATCH] for start in range(0, len(queries), BATCH)]
        return [result for results in parallel_map(self._batch, batches, self._concurrency) for result in results]

    def _batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        body = json.dumps({"items": protocol.QuerySchema(many=True).dump(queries)})
        if len(body) >= protocol.MAX_BODY_BYTES:
            if len(queries) > 1:
                return [result for query in queries for result in self._batch([query])]
            return [ServiceError(f"The request is over the limit of {protocol.MAX_BODY_BYTES // 2**20} MiB.", 413)]
        options = {"content": body, "headers": {"Content-Type": "application/json"}, "again_if": _partly_unanswered}
        reply = self._call("POST", "/v1/inspect/batch", "results", **options)
        return [protocol.inspection_or_error(result) for result in reply["results"]]

    def _call(self, method: str, path: str, expected: str, **options: Any) -> dict[str, Any]:
        response = self._service.request(method, path, **options)
        if expected in (reply := _document(response)) and response.is_success:
            return reply
        status, detail = response.status_code, reply.get("detail") or "That is not a boxaudit service's reply."
        raise ServiceError(f"{self._service.where}{path} answered {status}. {detail}", status)


def _partly_unanswered(response: httpx.Response) -> bool:
    return passing(response) or any(result.get("status") == 503 for result in _document(response).get("results", []))


def _document(response: httpx.Response) -> dict[str, Any]:
    try:
        reply = response.json()
    except ValueError:
        return {}
    return reply if isinstance(reply, dict) else {}
