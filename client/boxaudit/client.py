"""The REST client."""

import json
import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

import httpx

from boxaudit.retrying import RETRY_SECONDS, RetryingHttp, header_safe, is_transient
from boxaudit_core import defaults, images, protocol
from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.records import DEFAULT_METHOD, Inspection, Method, ModelInfo, Query, codec, schemas
from boxaudit_core.runtime.parallel import parallel_map

# Images in one request.
BATCH_SIZE = 8


def parse_api_keys(text: str) -> list[str]:
    """Split text into keys at commas and white space."""
    return [header_safe(key, "An API key") for key in text.replace(",", " ").split()]


class Client:
    """A connection to a running boxaudit service. Use it in a `with` block, or call `close`.

    Args:
        url: The service's address, such as "http://localhost:8000".
        api_key: The key to send. By default, the first in the variable BOXAUDIT_API_KEY.
        timeout: The seconds to wait for each attempt at a request.
        retry_seconds: How long to keep retrying once an attempt has failed.
        concurrency: How many requests `inspect_batch` has in flight at once.

    Raises:
        ServiceError: The URL or the key is malformed.
    """

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        timeout: float = 300,
        retry_seconds: float = RETRY_SECONDS,
        concurrency: int = defaults.CONCURRENCY,
    ) -> None:
        self._service = RetryingHttp(url, timeout, retry_seconds)
        self._concurrency = concurrency
        if api_key is None:
            api_key = os.environ.get("BOXAUDIT_API_KEY", "")
        keys = parse_api_keys(api_key)
        if keys:
            self._service.http.headers["Authorization"] = f"Bearer {keys[0]}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections to the service."""
        self._service.http.close()

    def ready(self) -> bool:
        """Ask once, with no retry, whether the service can answer queries.

        Returns:
            False if it is not ready or cannot be reached.
        """
        try:
            reply = self._call("GET", "/readyz", expected_key="ready", retry_if=None)
        except ServiceError:
            return False
        return bool(reply["ready"])

    def model(self) -> ModelInfo:
        """Ask which model the service runs.

        Returns:
            The model's description, with its classes and their quality.

        Raises:
            ServiceError: The service cannot be reached, or refused the request.
        """
        reply = self._call("GET", "/v1/model", expected_key="classes")
        return schemas.ModelInfoSchema().load(reply)

    def inspect(
        self,
        image: str | Path | bytes,
        annotations: Sequence[Mapping[str, Any]],
        *,
        name: str | None = None,
        method: Method = DEFAULT_METHOD,
        thresholds: Mapping[str, float] | None = None,
    ) -> Inspection:
        """Check the labels of one image.

        Args:
            image: An image file, or its bytes.
            annotations: The labels, each as {"id", "category", "bbox": [x, y, w, h]}, in pixels. They may hold
                numpy's or torch's numbers and arrays.
            name: The image's name in its dataset. By default, the file's name.
            method: How to score the labels, as for `audit`.
            thresholds: Values for fields of `Thresholds`, which the paper's methods use.

        Returns:
            The image's proposals, most suspect first, and the rules' findings on its labels.

        Raises:
            ImageError: The image file cannot be read.
            ServiceError: The service cannot be reached, or refused the request.
        """
        if not isinstance(image, bytes):
            if name is None:
                name = Path(image).name
            image = images.read_bytes(Path(image))
        form = {
            # `tolist` converts numpy's and torch's numbers and arrays.
            "annotations": json.dumps(annotations, default=lambda value: value.tolist()),
            "name": name or "",
            "method": method,
            "thresholds": json.dumps(thresholds or {}),
        }
        files = {"image": ("image", image)}
        reply = self._call("POST", "/v1/inspect", expected_key="proposals", data=form, files=files)
        return codec.read_inspection(reply)

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        """Check the labels of many images, a few to a request.

        Args:
            queries: Each image's bytes and labels.

        Returns:
            One result for each query, in order. A query that was refused has its error in place of an inspection.

        Raises:
            ServiceError: The service cannot be reached, or refused a whole request.
        """
        batches = [queries[start : start + BATCH_SIZE] for start in range(0, len(queries), BATCH_SIZE)]
        return list(chain.from_iterable(parallel_map(self._send_batch, batches, self._concurrency)))

    def _send_batch(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        """Send the queries in one request, or one by one if together they are too large."""
        body = json.dumps({"items": protocol.QuerySchema(many=True).dump(queries)})
        if len(body) >= protocol.MAX_BODY_BYTES:
            if len(queries) > 1:
                return [result for query in queries for result in self._send_batch([query])]
            return [ServiceError(f"The request is over the limit of {protocol.MAX_BODY_BYTES // 2**20} MiB.", 413)]
        reply = self._call(
            "POST",
            "/v1/inspect/batch",
            expected_key="results",
            retry_if=_batch_needs_retry,
            content=body,
            headers={"Content-Type": "application/json"},
        )
        return [protocol.inspection_or_error(result) for result in reply["results"]]

    def _call(self, method: str, path: str, *, expected_key: str, **options: Any) -> dict[str, Any]:
        """Return the JSON reply. One that lacks `expected_key` is taken to come from some other kind of server."""
        response = self._service.request(method, path, **options)
        reply = _json_object(response)
        if response.is_success and expected_key in reply:
            return reply
        status = response.status_code
        detail = reply.get("detail") or "That is not a boxaudit service's reply."
        raise ServiceError(f"{self._service.where}{path} answered {status}. {detail}", status)


def _batch_needs_retry(response: httpx.Response) -> bool:
    """A batch can succeed as a whole while the model was unavailable for some of its queries."""
    if is_transient(response):
        return True
    results = _json_object(response).get("results", [])
    return any(result.get("status") == 503 for result in results)


def _json_object(response: httpx.Response) -> dict[str, Any]:
    """The body, or an empty dictionary if it is not a JSON object."""
    try:
        body = response.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}
