import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest
from hypothesis import settings

import boxaudit
from boxaudit.experiments import demo
from boxaudit_core.formats import read_dataset
from boxaudit_core.records import Query

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A wait ends as soon as it can, so only a failing test takes this long. It allows for a slow and busy machine.
WAIT_SECONDS = 300

_WITHOUT = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name in {}:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Absent())
from boxaudit.cli.main import main
sys.exit(main())
"""


def without(*modules):
    """The command that runs boxaudit as if those modules were not installed."""
    return [sys.executable, "-c", _WITHOUT.format(modules)]


def wait_until(condition, seconds=WAIT_SECONDS, interval=0.03):
    """Call `condition` until it returns something true, and return that. Fail after `seconds`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        result = condition()
        if result:
            return result
        time.sleep(interval)
    pytest.fail(f"The condition was still false after {seconds} seconds.")


def free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def background(command, **options):
    """Run a program for the length of a `with` block, and then kill it."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def chromium():
    for name in ("chromium", "chromium-browser", "google-chrome"):
        path = shutil.which(name)
        if path:
            return path
    pytest.fail("Chromium is not installed. `make test` installs it on Debian.")


def _queries_of(folder):
    return [Query(sample.path.read_bytes(), sample.labels, sample.name) for sample in read_dataset(folder).samples]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXAUDIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The demo, run once: the folder of its dataset, and its result."""
    folder = tmp_path_factory.mktemp("demo")
    return folder / "shapes", demo.run(folder, seed=0)


@pytest.fixture(scope="session")
def model(shapes):
    return shapes[1].folder / "model"


@pytest.fixture(scope="session")
def inspector(model):
    from boxaudit_engine.inspector import Inspector

    return Inspector.load(model)


@pytest.fixture(scope="session")
def queries(shapes):
    return _queries_of(shapes[0])


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """Images that the model has never seen, with correct labels."""
    folder = tmp_path_factory.mktemp("clean")
    demo.make_dataset(folder, 8, seed=1, error_rate=0)
    return _queries_of(folder)


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """Runs `boxaudit serve` on a free port, and gives its URL and process."""

    @contextmanager
    def running(*options, launcher=(), **variables):
        log = tmp_path_factory.mktemp("serve") / "log"
        command = [*launcher, sys.executable, "-m", "boxaudit", "serve", "--port", "0", *map(str, options)]

        def announcement():
            match = re.search(r"Serving on (\S+)\n", log.read_text())
            assert match or process.poll() is None, log.read_text()
            return match

        with (
            log.open("w") as output,
            background(command, stdout=output, stderr=output, env=os.environ | variables) as process,
        ):
            process.log = log
            try:
                yield wait_until(announcement, interval=0.1)[1], process
            finally:
                process.terminate()
                process.wait(30)

    return running


@pytest.fixture(scope="session")
def embedded(serve, model):
    with serve("--model", model) as (url, _):
        yield url


@pytest.fixture(scope="session")
def torchserve(serve, model):
    with serve("--model", model, "--backend", "torchserve") as (url, _):
        yield url


@pytest.fixture(params=["embedded", "torchserve"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def client(url):
    with boxaudit.Client(url) as client:
        yield client
