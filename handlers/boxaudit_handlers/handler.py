"""The TorchServe handler: decode, call the engine, encode. A bad request does not fail its batch."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from marshmallow import ValidationError

from boxaudit_core import protocol
from boxaudit_core.errors import ImageError
from boxaudit_core.records import codec, schemas
from boxaudit_engine.inspector import Inspector

logger = logging.getLogger(__name__)


class Handler:
    """Packaged archives import this class by its module and name, so neither may change."""

    def initialize(self, context: Any) -> None:
        self._inspector = Inspector.load(Path(context.system_properties["model_dir"]))

    def handle(self, requests: list[dict[str, Any]], context: Any) -> list[bytes]:
        return [self._handle_one(request, index, context) for index, request in enumerate(requests)]

    def _handle_one(self, request: dict[str, Any], index: int, context: Any) -> bytes:
        """`index` is the request's place in its batch, by which `context` sets the status and headers of its reply."""
        # Errors become problem documents, because raising would fail every request of the batch.
        try:
            reply, stage_seconds = self._answer(_decode(request))
            context.set_response_header(index, "Server-Timing", _server_timing(stage_seconds))
        except (ValidationError, ImageError) as error:
            reply = protocol.problem_with_fields(error)
        except Exception:
            logger.exception("Inspection failed")
            reply = protocol.problem(500, "The inspection failed; see TorchServe's log.")

        # Only a problem document has a status.
        if "status" in reply:
            context.set_response_status(reply["status"], reply["title"], index)
            context.set_response_content_type(index, "application/problem+json")
        else:
            context.set_response_content_type(index, "application/json")
        return json.dumps(reply).encode()

    def _answer(self, body: Any) -> tuple[dict[str, Any], Mapping[str, float]]:
        """Return the reply, and the seconds that each stage took."""
        if body == {"describe": "model"}:
            return schemas.ModelInfoSchema().dump(self._inspector.model()), {}
        query = protocol.QuerySchema().load(body)
        inspection = self._inspector.inspect(query)
        return codec.write_inspection(inspection), inspection.seconds


def _decode(request: dict[str, Any]) -> Any:
    """Return the query's fields, whether they came as one body or as the parts of a form.

    TorchServe passes each as bytes, text or parsed JSON, depending on its content type.
    """
    parts = {name: bytes(part) if isinstance(part, bytearray) else part for name, part in request.items()}
    for name in ("body", "annotations", "thresholds"):
        if isinstance(parts.get(name), bytes | str):
            parts[name] = protocol.parse_json(parts[name], name)
    return parts.get("body", parts)


def _server_timing(stage_seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{stage};dur={1000 * seconds:.2f}" for stage, seconds in stage_seconds.items())
