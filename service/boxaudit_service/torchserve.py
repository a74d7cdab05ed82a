"""The backend that passes queries to a running TorchServe."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from boxaudit_core import quick, schemas
from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.records import Inspection, ModelInfo, Query

_DEFAULT_ADDRESSES = {"inference": "http://127.0.0.1:8080", "management": "http://127.0.0.1:8081"}
# Enough requests at once to fill two of TorchServe's batches.
_IN_FLIGHT = 8


class TorchServeBackend:
    """`folder` is where TorchServe was started: it holds config.properties and key_file.json."""

    def __init__(self, folder: Path) -> None:
        try:
            lines = (folder / "config.properties").read_text().splitlines()
        except OSError as error:
            raise ServiceError(f"{folder} has no config.properties, so it is not a TorchServe's folder.") from error
        settings = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}
        self._addresses = {api: settings.get(f"{api}_address", url) for api, url in _DEFAULT_ADDRESSES.items()}
        self._keys = folder / "key_file.json"
        # No proxy from the environment: images and keys stay on this machine.
        self._http = httpx.Client(trust_env=False)

    def ready(self) -> bool:
        """By the workers' status, since /ping says Healthy while a model loads or crashes."""
        try:
            (model,) = self._call("management", "/models/boxaudit", timeout=2)
        except ServiceError:
            return False
        return any(worker["status"] == "READY" for worker in model["workers"])

    def model(self) -> ModelInfo:
        return schemas.ModelInfoSchema().load(self._call("inference", "/predictions/boxaudit", {"describe": "model"}))

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        with ThreadPoolExecutor(_IN_FLIGHT) as pool:
            return list(pool.map(self._inspect, queries))

    def _inspect(self, query: Query) -> Inspection | BoxauditError:
        try:
            reply = self._call("inference", "/predictions/boxaudit", schemas.QuerySchema().dump(query))
        except ServiceError as error:
            return error
        return quick.inspection_or_error(reply)

    def _call(self, api: str, path: str, body: Any = None, timeout: float = 300) -> Any:
        try:
            # Read each time, since a TorchServe that was restarted has new keys.
            key = json.loads(self._keys.read_bytes())[api]["key"] if self._keys.exists() else None
            response = self._http.request(
                "GET" if body is None else "POST",
                self._addresses[api] + path,
                content=None if body is None else json.dumps(body),
                headers={"Content-Type": "application/octet-stream"}
                | ({"Authorization": f"Bearer {key}"} if key else {}),
                timeout=timeout,
            )
            reply = response.json()
        except (httpx.HTTPError, OSError, ValueError) as error:
            raise ServiceError(f"TorchServe did not answer: {error}") from error
        if response.status_code not in (200, 422):
            raise ServiceError(
                f"TorchServe answered {response.status_code}: {reply.get('message', reply.get('detail'))}"
            )
        return reply
