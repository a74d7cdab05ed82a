"""The REST client."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import httpx
from marshmallow import ValidationError

from boxaudit_core import images, quick, schemas
from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.records import DEFAULT_METHOD, Inspection, Method, ModelInfo, Query


class Client:
    def __init__(self, url: str, *, timeout: float = 300) -> None:
        try:
            self._http = httpx.Client(base_url=url, timeout=httpx.Timeout(timeout, connect=10))
        except httpx.InvalidURL as error:
            raise ServiceError(f"{url!r} is not a URL: {error}") from error
        # For messages, which must not show a password.
        self._where = str(self._http.base_url.copy_with(userinfo=b"")).rstrip("/")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def ready(self) -> bool:
        try:
            return bool(self._call("GET", "/readyz", "ready")["ready"])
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
        return quick.read_inspection(reply)

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        """One result for each query, in order. A query that is refused gives its error in its place."""
        body = json.dumps({"items": schemas.QuerySchema(many=True).dump(queries)})
        if len(body) >= schemas.MAX_BODY_BYTES:
            if len(queries) > 1:
                return [result for query in queries for result in self.inspect_batch([query])]
            return [ServiceError(f"The request is over the limit of {schemas.MAX_BODY_BYTES // 2**20} MiB.", 413)]
        reply = self._call(
            "POST", "/v1/inspect/batch", "results", content=body, headers={"Content-Type": "application/json"}
        )
        return [quick.inspection_or_error(result) for result in reply["results"]]

    def _call(self, method: str, path: str, expected: str, **options: Any) -> dict[str, Any]:
        try:
            response = self._http.request(method, path, **options)
        except httpx.HTTPError as error:
            raise ServiceError(f"Cannot reach the service at {self._where}: {error}") from error
        try:
            reply = schemas.parse_json(response.content, "reply")
        except ValidationError:
            reply = None
        if isinstance(reply, dict) and response.is_success and expected in reply:
            return reply
        told = reply.get("detail") if isinstance(reply, dict) else None
        detail = told or "That is not a boxaudit service's reply."
        raise ServiceError(f"{self._where}{path} answered {response.status_code}. {detail}", response.status_code)
