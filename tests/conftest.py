import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from hypothesis import settings

import boxaudit
from boxaudit.experiments import demo
from boxaudit_core.formats import read_dataset
from boxaudit_core.records import Query

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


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
    """The command line, as if those were not installed."""
    return [sys.executable, "-c", _WITHOUT.format(modules)]


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.03)


def chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXAUDIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The demo, run once: its folder, and what it found."""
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
    return [Query(s.path.read_bytes(), s.labels, s.name) for s in read_dataset(shapes[0]).samples]


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """Images that the model has never seen, with correct labels."""
    folder = tmp_path_factory.mktemp("clean")
    demo.make_dataset(folder, 8, seed=1, error_rate=0)
    return [Query(s.path.read_bytes(), s.labels, s.name) for s in read_dataset(folder).samples]


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """Runs `boxaudit serve` on a free port, and gives its URL and process."""

    @contextmanager
    def running(*options, launcher=(), **variables):
        log = tmp_path_factory.mktemp("serve") / "log"
        with log.open("w") as output:
            command = [*launcher, sys.executable, "-m", "boxaudit", "serve", "--port", "0", *map(str, options)]
            process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | variables)
        process.log = log
        try:
            deadline = time.monotonic() + 300
            while not (url := re.search(r"Serving on (\S+)\n", log.read_text())):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.1)
            yield url[1], process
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
