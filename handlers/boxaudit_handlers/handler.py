"""The TorchServe handler: decode, call the engine, encode. Each request of a batch stands alone."""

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
    def initialize(self, context: Any) -> None:
        self._inspector = Inspector.load(Path(context.system_properties["model_dir"]))

    def handle(self, requests: list[dict[str, Any]], context: Any) -> list[bytes]:
        replies = []
        for index, request in enumerate(requests):
            # Raising would fail every request of the batch.
            try:
                reply, seconds = self._answer(_decode(request))
                timing = ", ".join(f"{stage};dur={1000 * taken:.2f}" for stage, taken in seconds.items())
                context.set_response_header(index, "Server-Timing", timing)
            except (ValidationError, ImageError) as error:
                reply = protocol.problem_with_fields(error)
            except Exception:
                logger.exception("Inspection failed")
                reply = protocol.problem(500, "The inspection failed; see TorchServe's log.")
            failed = "status" in reply
            if failed:
                context.set_response_status(reply["status"], reply["title"], index)
            context.set_response_content_type(index, "application/problem+json" if failed else "application/json")
            replies.append(json.dumps(reply).encode())
        return replies

    def _answer(self, body: Any) -> tuple[dict[str, Any], Mapping[str, float]]:
        if body == {"describe": "model"}:
            return schemas.ModelInfoSchema().dump(self._inspector.model()), {}
        inspection = self._inspector.inspect(protocol.QuerySchema().load(body))
        return codec.write_inspection(inspection), inspection.seconds


def _decode(request: dict[str, Any]) -> Any:
    """TorchServe hands over a body, or each part of a form, as bytes, text or parsed JSON, by its content type."""
    parts = {name: bytes(part) if isinstance(part, bytearray) else part for name, part in request.items()}
    for name in ("body", "annotations", "thresholds"):
        if isinstance(parts.get(name), bytes | str):
            parts[name] = protocol.parse_json(parts[name], name)
    return parts.get("body", parts)
