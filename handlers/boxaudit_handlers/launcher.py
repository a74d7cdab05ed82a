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

MIN_JAVA, RESTART_SECONDS = 17, 2
# A shell leads TorchServe's process group, and ends the group when TorchServe ends. It also does so when its
# input closes, which happens even if this process is killed outright. $0 is the folder.
_KEEPER = '("$@"; kill -KILL 0) & read -r _; rm -rf -- "$0"; kill -KILL 0'
_START = [sys.executable, "-c", "from ts.model_server import start; start()", "--start", "--foreground", "--ncs"]
logger = logging.getLogger(__name__)


class TorchServe:
    def __init__(self, folder: Path) -> None:
        self.folder, self._stopping, self._restarts = folder, threading.Event(), 0
        self._process, self._lock = self._start(), threading.Lock()
        threading.Thread(target=self._supervise, daemon=True).start()

    def check_started(self) -> None:
        """TorchServe restarts a worker that cannot load for ever, so its log has to tell."""
        log = "".join(file.read_text(errors="replace") for file in sorted(self.folder.glob("*.log")))
        if self._restarts or "Backend worker process died" in log:
            causes = re.findall(r"\S*(?:Error|Exception)\b.*", log) or log.splitlines()
            told = [line for line in causes if "boxaudit" in line] or causes
            raise ServiceError(f"TorchServe could not start: {' | '.join(told[-3:])}")

    def stop(self) -> None:
        """It keeps no state, so there is nothing to wait for."""
        self._stopping.set()
        with self._lock:
            _end(self._process)

    def _supervise(self) -> None:
        while not self._stopping.is_set():
            self._process.wait()
            with self._lock:
                if not self._stopping.is_set():
                    _end(self._process)
                    self._restarts += 1
                if not self._stopping.wait(RESTART_SECONDS):
                    logger.error("TorchServe ended, and is being started again.")
                    self._process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        options = ["--ts-config", CONFIG.name, "--log-config", str(CONFIG.with_name("log4j2.xml"))]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("TS_", "BOXAUDIT_API"))}
        with (self.folder / "console.log").open("wb") as log:
            return subprocess.Popen(
                ["sh", "-c", _KEEPER, self.folder, *_START, *options],
                cwd=self.folder,
                # Its pid file, worker sockets and unpacked model go to these.
                env=inherited | dict.fromkeys(("TMPDIR", "TEMP"), str(self.folder)),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(Path(home, "bin", "java") if home else "java")
    said = subprocess.run([java, "-version"], capture_output=True, text=True, check=False).stderr if java else ""
    version = re.search(r'version "(\d+)', said)
    if not version or int(version[1]) < MIN_JAVA:
        found = f"Java {version[1]}" if version else "none in JAVA_HOME" if home else "none on PATH"
        raise ServiceError(
            f"TorchServe needs Java {MIN_JAVA} or later, and found {found}. Install it (on Debian or Ubuntu: "
            "apt-get install openjdk-17-jre-headless), or use --backend embedded, which needs no Java."
        )


@contextmanager
def launch(model: Path) -> Iterator[TorchServe]:
    require_java()
    with tempfile.TemporaryDirectory(prefix="boxaudit-") as scratch:
        folder = Path(scratch)
        package(model, folder)
        (folder / CONFIG.name).write_text(_with_free_ports(CONFIG.read_text()))
        torchserve = TorchServe(folder)
        try:
            yield torchserve
        finally:
            torchserve.stop()


def _with_free_ports(config: str) -> str:
    with ExitStack() as held:

        def free_port(_: re.Match[str]) -> str:
            return str(held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1])

        return re.sub(r"(?:(?<=127\.0\.0\.1:)|(?<=_port=))\d+", free_port, config)
