"""`serve` and `package`: joins a model to the service, or to TorchServe."""

import signal
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from boxaudit import extras, modelling
from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.policy import Policy, WithPolicy
from boxaudit_core.progress import Progress
from boxaudit_core.records import Backend
from boxaudit_engine.inspector import Inspector
from boxaudit_engine.model_folder import read_description
from boxaudit_engine.sources import Source

START_SECONDS = 900


def serve(
    model: str | None,
    checkpoint: Path | None,
    class_map: Mapping[str, str] | None,
    backend: str,
    torchserve_dir: Path | None,
    policy: Path | None,
    host: str,
    port: int,
    no_auth: bool,
) -> None:
    if model:
        Source.named(model, checkpoint, class_map=class_map)
    extras.require("torchserve" if model and backend == "torchserve" else "service", "Serving")
    house_rules = Policy.read(policy) if policy else None
    from boxaudit_service import server
    from boxaudit_service.torchserve import TorchServeBackend

    # As exceptions, so that a TorchServe that was started here is stopped on the way out.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda *_: sys.exit(0))
    with ExitStack() as stack:
        listener = stack.enter_context(server.listen(host, port, no_auth))
        answering: Backend
        if torchserve_dir:
            answering = TorchServeBackend(torchserve_dir)
        elif model is None:
            raise BoxauditError("Give --model, or --torchserve-dir to use a running TorchServe.")
        else:
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="boxaudit-")))
            folder = modelling.as_folder(model, checkpoint, class_map, scratch)
            answering = _own_torchserve(folder, stack) if backend == "torchserve" else Inspector.load(folder)
            for warning in answering.model().warnings:
                Progress(True).say(f"Note: {warning}")
        if house_rules:
            house_rules.require_classes(known.name for known in answering.model().classes)
            answering = WithPolicy(answering, house_rules)
        Progress(True).say(f"Serving on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        server.run(answering, listener)


def package(model: str, checkpoint: Path | None, class_map: Mapping[str, str] | None, out: Path) -> Path:
    extras.require("torchserve", "Packaging a model")
    from boxaudit_handlers import archive

    with TemporaryDirectory(prefix="boxaudit-") as scratch:
        folder = modelling.as_folder(model, checkpoint, class_map, Path(scratch))
        for warning in read_description(folder)[0].warnings:
            Progress(True).say(f"Note: {warning}")
        return archive.package(folder, out)


def _own_torchserve(model: Path, stack: ExitStack) -> Backend:
    from boxaudit_handlers.launcher import launch
    from boxaudit_service.torchserve import TorchServeBackend

    torchserve = stack.enter_context(launch(model))
    Progress(True).say(f"Starting TorchServe; its logs are in {torchserve.folder}")
    backend, deadline = TorchServeBackend(torchserve.folder), time.monotonic() + START_SECONDS
    while not backend.ready():
        torchserve.check_alive()
        if time.monotonic() > deadline:
            raise ServiceError(f"TorchServe had not loaded the model after {START_SECONDS} seconds.")
        time.sleep(0.25)
    return backend
