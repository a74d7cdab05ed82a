"""Killing each part during an audit, and dividing an audit, ends in the report of an undisturbed one."""

import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import psutil
import pytest

import boxaudit
from boxaudit.cli.main import main
from conftest import wait_until


def answers_in(out):
    file = out / ".cache/inspections"
    return file.read_bytes().count(b"}\n") if file.exists() else 0


def alive(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def descendant_running(process, word):
    return next(child for child in descendants(process) if word in " ".join(child.cmdline()))


@contextmanager
def running(command):
    """A process that is killed when the block ends, so that a failed test does not wait for it."""
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("backend", ["embedded", "torchserve"])
def test_an_audit_outlives_its_client_and_its_service(serve, shapes, model, backend, tmp_path):
    with ExitStack() as stack:
        url, service = stack.enter_context(serve("--model", model, "--backend", backend))
        command = [sys.executable, "-m", "boxaudit", "audit", shapes[0], "--url", url, "--out", tmp_path]
        with running(command):
            wait_until(lambda: answers_in(tmp_path) >= 16)
        kept = (tmp_path / ".cache/inspections").read_bytes()
        assert not (tmp_path / "report.json").exists()

        client = stack.enter_context(running(command))
        family = descendants(service)
        folders = {Path(process.cwd()) for process in family}
        wait_until(lambda: answers_in(tmp_path) > kept.count(b"}\n"))
        service.kill()
        wait_until(lambda: not alive(family))
        assert client.poll() is None and not any(folder.exists() for folder in folders)
        stack.enter_context(serve("--model", model, "--backend", backend, "--port", httpx.URL(url).port))
        assert client.wait(120) == 0
        metrics = httpx.get(f"{url}/metrics").text
        images_scored = metrics.partition('stage_seconds_count{stage="scoring"} ')[2].split()[0]
        assert float(images_scored) <= 90 - 16
    assert (tmp_path / "report.json").read_bytes() == (shapes[1].folder / "report.json").read_bytes()


def test_torchserve_is_private_and_its_death_or_its_workers_costs_nothing(serve, shapes, model, queries, tmp_path):
    # The service stops first, which ends any request that the pool would wait for.
    with ThreadPoolExecutor() as pool, serve("--model", model, "--backend", "torchserve") as (url, service):
        family = descendants(service)
        listening = [c.laddr for process in family for c in process.net_connections() if c.status == "LISTEN"]
        assert len(listening) >= 2 and {a.ip for a in listening} <= {"127.0.0.1", "::ffff:127.0.0.1"}

        batch = pool.submit(boxaudit.Client(url, retry_seconds=0).inspect_batch, queries[:32])
        wait_until(lambda: 'stage="features"' in httpx.get(f"{url}/metrics").text)
        descendant_running(service, "model_service_worker").kill()
        wait_until(lambda: not boxaudit.Client(url).ready())
        assert [result.image for result in batch.result(timeout=300)] == [query.name for query in queries[:32]]

        audit = pool.submit(boxaudit.audit, shapes[0], url=url, out=tmp_path)
        wait_until(lambda: answers_in(tmp_path) >= 8)
        descendant_running(service, "model_service_worker").kill()
        wait_until(lambda: answers_in(tmp_path) >= 40)
        descendant_running(service, "org.pytorch.serve.ModelServer").kill()
        assert audit.result(timeout=300) == shapes[1].report and not alive(family)


def test_a_torchserve_of_ones_own_still_answers_when_its_keys_have_expired(serve, model, queries, tmp_path):
    from boxaudit_handlers import archive, launcher

    archive.package(model, tmp_path)
    # Keys expire after 0.05 minutes, which is 3 seconds.
    config = launcher.with_free_ports(archive.CONFIG.read_text()).replace("5256000", "0.05")
    (tmp_path / "config.properties").write_text(config)
    torchserve = launcher.TorchServe(tmp_path)
    try:
        with serve("--torchserve-dir", tmp_path) as (url, _), boxaudit.Client(url, retry_seconds=0) as client:
            wait_until(client.ready)
            first = client.inspect(queries[0].image, [])
            keys = json.loads((tmp_path / "key_file.json").read_text())
            time.sleep(3.5)
            assert client.inspect(queries[0].image, []) == first and client.ready()
            assert json.loads((tmp_path / "key_file.json").read_text())["inference"] != keys["inference"]
            torchserve.stop()
            assert not client.ready()
            with pytest.raises(boxaudit.ServiceError, match="503"):
                client.inspect(queries[0].image, [])
    finally:
        torchserve.stop()


def test_merged_shards_are_the_whole_audit(shapes, model, tmp_path, capsys):
    data = shutil.copytree(shapes[0], tmp_path / "data")
    out = tmp_path / "shards"
    coco = json.loads((data / "labels.json").read_text())
    coco["annotations"] += [coco["annotations"][9], {"image_id": 999}, coco["annotations"][0] | {"bbox": [0, 0, 0, 0]}]
    (data / "labels.json").write_text(json.dumps(coco))
    (data / "images/shapes-004.jpg").unlink()
    (data / "images/shapes-002.jpg").write_bytes((data / "images/shapes-002.jpg").read_bytes()[:2000])
    boxaudit.audit(data, model=model, out=tmp_path / "whole")
    for index in (2, 0):
        boxaudit.audit(data, model=model, shard=f"{index}/3", out=out / str(index))
    merge = ["merge", str(out), "--out", str(tmp_path / "merged")]
    assert main(merge) == 2 and "1/3 is missing" in capsys.readouterr().err
    boxaudit.audit(data, model=model, shard="1/3", method="uncalibrated", out=out / "1")
    assert main(merge) == 2 and "differ in the method" in capsys.readouterr().err
    boxaudit.audit(data, model=model, shard="1/3", out=out / "1")
    assert main(merge) == 1 and "2 of 90 images could not be checked" in capsys.readouterr().out
    for file in ("report.json", "report.html", "report.csv", "dataset.json"):
        assert (tmp_path / "merged" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


@pytest.mark.parametrize(("shard", "message"), [("3/3", "from 0"), ("a", "from 0"), ("0/3", "share a model")])
def test_a_shard_that_could_not_be_merged_is_refused(tmp_path, shard, message):
    with pytest.raises(boxaudit.BoxauditError, match=message):
        boxaudit.audit(tmp_path, shard=shard, out=tmp_path)
