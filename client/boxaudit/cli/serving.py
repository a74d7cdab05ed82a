"""`serve`, `package` and `prefetch`: the commands that put a model behind the service, or prepare it for that."""

import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from boxaudit import extras
from boxaudit.auditing.backends import BackendSpec, with_policy
from boxaudit.client import parse_api_keys
from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.records import Backend, ModelInfo
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.model.folder import read_description

# How long TorchServe may take to load the model, and how often it is asked whether it has.
START_SECONDS = 900
POLL_SECONDS = 0.25
_STDERR = Progress(True)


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
    """Answer the REST API until a signal stops it. The arguments are the options of `boxaudit serve`."""
    if (model is None) == (torchserve_dir is None):
        raise BoxauditError("Give either --model, or --torchserve-dir to use a running TorchServe.")
    spec = None if model is None else BackendSpec.named(model=model, checkpoint=checkpoint, class_map=class_map)
    starts_torchserve = spec is not None and backend == "torchserve"
    extras.require("torchserve" if starts_torchserve else "service", "Serving")
    from boxaudit_service import logs, server
    from boxaudit_service.access import Access
    from boxaudit_service.torchserve import TorchServeBackend

    access = Access(_api_keys(api_key_file), cors_origin or (), no_auth)
    # Exit by raising, so that a TorchServe that was started here is stopped on the way out.
    _on_stop_signals(lambda: sys.exit(0))
    with ExitStack() as stack:
        listener = stack.enter_context(server.listen(host, port, access))
        model_backend: Backend
        if spec is None:
            model_backend = TorchServeBackend(torchserve_dir or Path())
        else:
            model_backend = _start_torchserve(spec, stack) if starts_torchserve else spec.open(stack)
            _show_warnings(model_backend.model())
        model_backend = with_policy(model_backend, policy)

        logs.log_as_json()
        shutdown = _GracefulShutdown()
        _on_stop_signals(shutdown.request)
        url_host = f"[{host}]" if ":" in host else host
        bound_port = listener.getsockname()[1]
        _STDERR.say(f"Serving on http://{url_host}:{bound_port}")
        server.run(model_backend, access, listener, queue, batch_queue, shutdown.is_requested)


def package(model: str, checkpoint: Path | None, class_map: Mapping[str, str] | None, out: Path) -> Path:
    """Pack a model for TorchServe into the folder `out`, and return the archive's path."""
    extras.require("torchserve", "Packaging a model")
    from boxaudit_handlers import archive

    spec = BackendSpec.named(model=model, checkpoint=checkpoint, class_map=class_map)
    with spec.as_model_folder() as folder:
        info, _ = read_description(folder)
        _show_warnings(info)
        return archive.package(folder, out)


def prefetch(model: str | None) -> None:
    """Download the pretrained weights that a model needs, or with no model, those that `fit` needs."""
    extras.require("engine", "Fetching weights")
    if model is None:
        from boxaudit_engine.backbones import networks

        networks.prefetch()
    else:
        # Opening a model downloads whatever it lacks.
        with ExitStack() as stack:
            BackendSpec.named(model=model).open(stack)


class _GracefulShutdown:
    """The first signal lets the requests in progress finish. A second one exits without waiting for them."""

    def __init__(self) -> None:
        self._requested = False

    def request(self) -> None:
        if self._requested:
            os._exit(1)
        self._requested = True

    def is_requested(self) -> bool:
        return self._requested


def _on_stop_signals(handler: Callable[[], object]) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        # Windows has no SIGHUP. A signal that is being ignored, as under nohup, stays ignored.
        number = getattr(signal, name, None)
        if number is not None and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: handler())


def _api_keys(file: Path | None) -> list[str]:
    """The keys in the file, and those in BOXAUDIT_API_KEY."""
    keys = []
    if file is not None:
        keys = parse_api_keys(file.read_text(encoding="utf-8-sig", errors="replace"))
        if not keys:
            raise BoxauditError(f"{file} holds no API key.")
    return keys + parse_api_keys(os.environ.get("BOXAUDIT_API_KEY", ""))


def _show_warnings(info: ModelInfo) -> None:
    for warning in info.warnings:
        _STDERR.say(f"Note: {warning}")


def _start_torchserve(spec: BackendSpec, stack: ExitStack) -> Backend:
    """Start a private TorchServe, which `stack` stops, and wait until it has loaded the model."""
    from boxaudit_handlers.launcher import launch
    from boxaudit_service.torchserve import TorchServeBackend

    with spec.as_model_folder() as folder:
        torchserve = stack.enter_context(launch(folder))
    _STDERR.say(f"Starting TorchServe; its logs are in {torchserve.folder}")
    backend = TorchServeBackend(torchserve.folder)
    deadline = time.monotonic() + START_SECONDS
    while not backend.ready():
        torchserve.check_started()
        if time.monotonic() > deadline:
            raise ServiceError(f"TorchServe had not loaded the model after {START_SECONDS} seconds.")
        time.sleep(POLL_SECONDS)
    return backend
