"""Runs a private TorchServe for one model: its own folder, its own ports, nothing left behind."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from boxaudit_core.errors import ServiceError
from boxaudit_handlers.archive import CONFIG, package

MIN_JAVA = 17


@dataclass(frozen=True)
class TorchServe:
    folder: Path
    process: subprocess.Popen[bytes]

    def check_alive(self) -> None:
        """TorchServe restarts a worker that cannot load for ever, so its log has to tell."""
        log = (self.folder / "console.log").read_text(errors="replace")
        if self.process.poll() is not None or "Backend worker process died" in log:
            causes = re.findall(r"\S*(?:Error|Exception)\b.*", log) or log.splitlines()
            told = [line for line in causes if "boxaudit" in line] or causes
            raise ServiceError(f"TorchServe could not start: {' | '.join(told[-3:])}")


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
        command = [
            sys.executable,
            "-c",
            "from ts.model_server import start; start()",
            "--start",
            "--foreground",
            "--ncs",
        ]
        with (folder / "console.log").open("wb") as log:
            process = subprocess.Popen(
                [*command, "--ts-config", CONFIG.name],
                cwd=folder,
                # Its pid file, worker sockets and unpacked model go to these.
                env={k: v for k, v in os.environ.items() if not k.startswith("TS_")}
                | {"TMPDIR": scratch, "TEMP": scratch},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield TorchServe(folder, process)
        finally:
            # It keeps no state, so there is nothing to wait for.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _with_free_ports(config: str) -> str:
    with ExitStack() as held:

        def free_port(_: re.Match[str]) -> str:
            return str(held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1])

        return re.sub(r"(?:(?<=127\.0\.0\.1:)|(?<=_port=))\d+", free_port, config)
