"""A real service with a key, a small queue and a cap on its memory: access, overload, and stopping."""

import json
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import psutil
import pytest

import boxaudit
from boxaudit_core.protocol import QuerySchema
from conftest import wait_until

KEY = "first-s3cret"
ORIGIN = "https://tool.example"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module", params=["embedded", "torchserve"])
def service(serve, model, request):
    settings = {
        "BOXAUDIT_API_KEY": f"{KEY},second-s3cret",
        "BOXAUDIT_CORS_ORIGIN": ORIGIN,
        "BOXAUDIT_QUEUE": "3",
        "BOXAUDIT_BACKEND": request.param,
        "BOXAUDIT_BATCH_QUEUE": "not a number, and overruled",
    }
    capped = ["prlimit", f"--data={4 * 2**30}"]
    with serve("--model", model, "--batch-queue", 1, launcher=capped, **settings) as running:
        yield running


def unseen(queries, salt):
    """Request bodies whose images the service cannot have cached."""
    return [QuerySchema().dump(replace(query, image=query.image + salt)) for query in queries]


def post(url, body, path="/v1/inspect"):
    return httpx.post(url + path, json=body, headers=AUTHORISED, timeout=120)


def wait_for_a_batch(url):
    def batch_is_queued():
        return 'boxaudit_queue_depth{lane="batch"} 1.0' in httpx.get(f"{url}/metrics", headers=AUTHORISED).text

    wait_until(batch_is_queued, seconds=60, interval=0.01)


def test_only_a_key_opens_it_and_no_key_is_logged(service, monkeypatch):
    url, process = service
    for authorisation in (b"", b"Bearer wrong-s3cret", b"Bearer \xff", b"Basic first-s3cret", b"Bearer first-s3cre"):
        for path in ("/v1/model?key=first-s3cret", "/metrics", "/first-s3cret"):
            response = httpx.get(url + path, headers={b"Authorization": authorisation})
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert {httpx.get(url + path).status_code for path in ("/healthz", "/readyz", "/openapi.json")} == {200}
    monkeypatch.setenv("BOXAUDIT_API_KEY", "second-s3cret\n")
    assert boxaudit.Client(url).model().classes
    with pytest.raises(boxaudit.ServiceError, match="401"):
        boxaudit.Client(url, api_key="wrong-s3cret").model()
    assert "s3cre" not in process.log.read_text()


def test_each_request_is_a_line_of_json_with_its_id(service):
    url, process = service
    ids = [httpx.get(f"{url}/v1/model", headers={"X-Request-ID": id}).headers["X-Request-ID"] for id in ("a-1", '"}')]
    lines = [json.loads(line) for line in process.log.read_text().splitlines()[-2:]]
    assert [(line["request_id"], line["status"]) for line in lines] == [("a-1", 401), (ids[1], 401)]
    assert len(ids[1]) == 32


def test_only_named_origins_are_let_in(service):
    for origin, allowed in ((ORIGIN, ORIGIN), (f"{ORIGIN}.other.example", None)):
        response = httpx.options(f"{service[0]}/v1/inspect", headers={"Origin": origin})
        assert (response.status_code, response.headers.get("Access-Control-Allow-Origin")) == (200, allowed)


@pytest.mark.parametrize("size_wh", [(50_000, 50_000), (10_000, 9_000), (1, 70_000_000)])
def test_an_image_that_decodes_to_gigabytes_is_refused(service, size_wh):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", *size_wh, 16, 6, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(10**7))) + chunk(b"IEND", b"")
    with pytest.raises(boxaudit.ServiceError, match=r"422.*over the limit"):
        boxaudit.Client(service[0], api_key=KEY).inspect(png, [])


def test_overload_is_refused_cleanly_and_the_client_waits_it_out(service, queries):
    url, _ = service
    with httpx.Client(headers=AUTHORISED, timeout=120) as http, ThreadPoolExecutor(24) as pool:
        sent = [pool.submit(http.post, f"{url}/v1/inspect", json=body) for body in unseen(queries[:24], b"overload")]
        assert httpx.get(f"{url}/healthz").status_code == httpx.get(f"{url}/readyz").status_code == 200
        replies = {(one.result().status_code, one.result().headers.get("Retry-After")) for one in sent}
        assert replies == {(200, None), (503, "1")}
    with boxaudit.Client(url, api_key=KEY, concurrency=3) as client:
        assert [result.image for result in client.inspect_batch(queries[:24])] == [q.name for q in queries[:24]]


def test_a_reviewer_does_not_wait_for_a_batch(service, queries):
    url, _ = service
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(post, url, {"items": unseen(queries[:64], b"batch")}, "/v1/inspect/batch")
        wait_for_a_batch(url)
        assert post(url, *unseen(queries[:1], b"reviewer")).status_code == 200 and not batch.done()
        assert batch.result().status_code == 200


def test_sigterm_finishes_what_is_in_flight_and_leaves_no_process(service, queries):
    url, process = service
    body = json.dumps(*unseen(queries[:1], b"slow")).encode()
    family = psutil.Process(process.pid).children(recursive=True)
    head = "POST /v1/inspect HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Authorization: Bearer {KEY}\r\nContent-Type: application/json\r\n"
    with ThreadPoolExecutor() as pool, socket.create_connection(("127.0.0.1", httpx.URL(url).port), 60) as uploading:
        uploading.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body[:100])
        batch = pool.submit(post, url, {"items": unseen(queries[:24], b"stopping")}, "/v1/inspect/batch")
        wait_for_a_batch(url)
        process.terminate()
        assert all("proposals" in result for result in batch.result().json()["results"])
        uploading.sendall(body[100:])
        assert uploading.makefile("rb").read().startswith(b"HTTP/1.1 200")
    assert process.wait(30) == 0

    def survivors():
        return [member for member in family if member.is_running() and member.status() != psutil.STATUS_ZOMBIE]

    wait_until(lambda: not survivors(), seconds=10)
