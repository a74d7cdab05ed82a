"""Runs a private TorchServe for one model: its own folder and ports, restarted if it dies, and never left behind."""

import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from boxaudit_core.errors import ServiceError
from boxaudit_handlers.archive import CONFIG, package

MIN_JAVA_VERSION = 17
RESTART_SECONDS = 2
# This shell script leads TorchServe's process group. $0 is the folder, and $@ is the command that starts TorchServe.
# It kills the group when TorchServe exits. When its input closes, which happens even if this process is killed with
# SIGKILL, it deletes the folder and kills the group.
_WATCHDOG_SCRIPT = '("$@"; kill -KILL 0) & read -r _; rm -rf -- "$0"; kill -KILL 0'
_START_COMMAND = [
    sys.executable,
    "-c",
    "from ts.model_server import start; start()",
    "--start",
    "--foreground",
    "--ncs",  # no configuration snapshots
]
# A port in config.properties, either after "127.0.0.1:" or after "_port=".
_PORT = re.compile(r"(?:(?<=127\.0\.0\.1:)|(?<=_port=))\d+")
logger = logging.getLogger(__name__)


class TorchServe:
    """A running TorchServe. `folder` holds its archive and its config.properties, and gets its logs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stopping = threading.Event()
        self._restarts = 0
        self._lock = threading.Lock()
        self._process = self._start()
        threading.Thread(target=self._supervise, daemon=True).start()

    def check_started(self) -> None:
        """Raise if the start has failed. Only the log shows that, as TorchServe restarts a failing worker for ever."""
        log = "".join(file.read_text(errors="replace") for file in sorted(self.folder.glob("*.log")))
        if self._restarts or "Backend worker process died" in log:
            raise ServiceError(f"TorchServe could not start: {_likely_cause(log)}")

    def stop(self) -> None:
        """Kill it. It keeps no state, so it needs no graceful shutdown."""
        self._stopping.set()
        with self._lock:
            _kill_group(self._process)

    def _supervise(self) -> None:
        while not self._stopping.is_set():
            self._process.wait()
            with self._lock:
                if not self._stopping.is_set():
                    _kill_group(self._process)
                    self._restarts += 1
                if not self._stopping.wait(RESTART_SECONDS):
                    logger.error("TorchServe ended, and is being started again.")
                    self._process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        options = ["--ts-config", CONFIG.name, "--log-config", str(CONFIG.with_name("log4j2.xml"))]
        # TS_ variables would override the configuration, and TorchServe has no use for the service's API keys.
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("TS_", "BOXAUDIT_API"))
        }
        # Its pid file, worker sockets and unpacked model go to the temporary folder.
        environment["TMPDIR"] = str(self.folder)
        environment["TEMP"] = str(self.folder)
        with (self.folder / "console.log").open("wb") as log:
            return subprocess.Popen(
                ["sh", "-c", _WATCHDOG_SCRIPT, self.folder, *_START_COMMAND, *options],
                cwd=self.folder,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


def _likely_cause(log: str) -> str:
    """The last three errors in the log, preferring those that mention boxaudit. With no errors, its last lines."""
    errors = re.findall(r"\S*(?:Error|Exception)\b.*", log) or log.splitlines()
    boxaudit_errors = [line for line in errors if "boxaudit" in line]
    causes = boxaudit_errors or errors
    return " | ".join(causes[-3:])


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _require_java() -> None:
    java_home = os.environ.get("JAVA_HOME")
    version = _java_version(java_home)
    if version is None:
        found = "none in JAVA_HOME" if java_home else "none on PATH"
    elif version < MIN_JAVA_VERSION:
        found = f"Java {version}"
    else:
        return
    raise ServiceError(
        f"TorchServe needs Java {MIN_JAVA_VERSION} or later, and found {found}. Install it (on Debian or Ubuntu: "
        "apt-get install openjdk-17-jre-headless), or use --backend embedded, which needs no Java."
    )


def _java_version(java_home: str | None) -> int | None:
    """The major version of the Java that TorchServe would use, if there is one."""
    java = shutil.which(Path(java_home, "bin", "java") if java_home else "java")
    if not java:
        return None
    output = subprocess.run([java, "-version"], capture_output=True, text=True, check=False).stderr
    match = re.search(r'version "(\d+)', output)
    return int(match[1]) if match else None


@contextmanager
def launch(model: Path) -> Iterator[TorchServe]:
    """Start TorchServe for a model folder. It may still be loading the model when this yields."""
    _require_java()
    with tempfile.TemporaryDirectory(prefix="boxaudit-") as scratch:
        folder = Path(scratch)
        package(model, folder)
        (folder / CONFIG.name).write_text(with_free_ports(CONFIG.read_text()))
        torchserve = TorchServe(folder)
        try:
            yield torchserve
        finally:
            torchserve.stop()


def with_free_ports(config: str) -> str:
    """Replace every port in the text of a config.properties with one that is free."""
    # Each socket stays open until the end, so that no port is chosen twice.
    with ExitStack() as sockets:

        def free_port(_: re.Match[str]) -> str:
            listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
            return str(listener.getsockname()[1])

        return _PORT.sub(free_port, config)
