"""`serve` and `package`: joins a model to the service, or to TorchServe."""

import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from boxaudit import extras
from boxaudit.auditing import backends, modelling
from boxaudit.client import keys_in
from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.records import Backend
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.detectors.kinds import DetectorSpec
from boxaudit_engine.model.folder import read_description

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
    api_key_file: Path | None,
    no_auth: bool,
    cors_origin: Sequence[str] | None,
    queue: int,
    batch_queue: int,
) -> None:
    if (model is None) == (torchserve_dir is None):
        raise BoxauditError("Give either --model, or --torchserve-dir to use a running TorchServe.")
    if model:
        DetectorSpec.named(model, checkpoint, class_map=class_map)
    extras.require("torchserve" if model and backend == "torchserve" else "service", "Serving")
    from boxaudit_service import logs, server
    from boxaudit_service.access import Access
    from boxaudit_service.torchserve import TorchServeBackend

    access = Access(_keys(api_key_file), cors_origin or (), no_auth)
    # As an exception, so that a TorchServe that was started here is stopped on the way out.
    _on_signals(lambda: sys.exit(0))
    with ExitStack() as stack:
        listener = stack.enter_context(server.listen(host, port, access))
        answering: Backend
        if model is None:
            answering = TorchServeBackend(torchserve_dir or Path())
        elif backend == "torchserve":
            answering = _own_torchserve(model, checkpoint, class_map, stack)
        else:
            answering = modelling.bare_or_fitted(model, checkpoint, class_map)
        for warning in answering.model().warnings if model else ():
            Progress(True).say(f"Note: {warning}")
        answering = backends.with_policy(answering, policy)
        logs.log_as_json()
        # The first signal lets requests finish. A second does not wait for them.
        signals: list[None] = []
        _on_signals(lambda: os._exit(1) if signals else signals.append(None))
        Progress(True).say(f"Serving on http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        server.run(answering, access, listener, queue, batch_queue, lambda: bool(signals))


def _on_signals(react: Callable[[], object]) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), lambda *_: react())


def _keys(file: Path | None) -> list[str]:
    listed = keys_in(file.read_text(encoding="utf-8-sig", errors="replace")) if file else []
    if file and not listed:
        raise BoxauditError(f"{file} holds no API key.")
    return [*listed, *keys_in(os.environ.get("BOXAUDIT_API_KEY", ""))]


def package(model: str, checkpoint: Path | None, class_map: Mapping[str, str] | None, out: Path) -> Path:
    extras.require("torchserve", "Packaging a model")
    from boxaudit_handlers import archive

    with TemporaryDirectory(prefix="boxaudit-") as scratch:
        folder = modelling.as_folder(model, checkpoint, class_map, Path(scratch))
        for warning in read_description(folder)[0].warnings:
            Progress(True).say(f"Note: {warning}")
        return archive.package(folder, out)


def prefetch(model: str | None) -> None:
    extras.require("engine", "Fetching weights")
    if model is None:
        from boxaudit_engine.backbones.features import pretrained

        pretrained()
    else:
        modelling.bare_or_fitted(model, None, None)


def _own_torchserve(
    model: str, checkpoint: Path | None, mapping: Mapping[str, str] | None, stack: ExitStack
) -> Backend:
    from boxaudit_handlers.launcher import launch
    from boxaudit_service.torchserve import TorchServeBackend

    with TemporaryDirectory(prefix="boxaudit-") as scratch:
        torchserve = stack.enter_context(launch(modelling.as_folder(model, checkpoint, mapping, Path(scratch))))
    Progress(True).say(f"Starting TorchServe; its logs are in {torchserve.folder}")
    backend, deadline = TorchServeBackend(torchserve.folder), time.monotonic() + START_SECONDS
    while not backend.ready():
        torchserve.check_started()
        if time.monotonic() > deadline:
            raise ServiceError(f"TorchServe had not loaded the model after {START_SECONDS} seconds.")
        time.sleep(0.25)
    return backend
