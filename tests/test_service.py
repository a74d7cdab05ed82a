"""Real servers on loopback: waitress with the engine embedded, and waitress in front of TorchServe."""

import base64
import io
import json
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import validate
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from ts.context import Context, RequestProcessor

import boxaudit
from boxaudit.cli.main import main
from boxaudit_core import protocol
from boxaudit_core.records import METHODS, Label, Thresholds
from boxaudit_handlers.handler import Handler


def as_json(query):
    return protocol.QuerySchema().dump(query)


@pytest.mark.parametrize("method", METHODS)
def test_the_same_proposals_in_process_over_http_and_through_torchserve(inspector, queries, client, method):
    odd = (Label("x", "disc", (1.2345, 2.3456, 40.0001, 50)), Label(2**70, "star", (float("nan"), 0, 5, 5)))
    batch = [
        replace(q, method=method, thresholds=Thresholds(nms_iou=0.4))
        for q in (*queries[:8], replace(queries[8], labels=odd))
    ]
    expected = [inspector.inspect(query) for query in batch]
    assert sum(len(inspection.proposals) for inspection in expected) > 8
    assert client.inspect_batch(batch) == expected
    annotations = as_json(batch[0])["annotations"]
    single = client.inspect(batch[0].image, annotations, name=batch[0].name, method=method, thresholds={"nms_iou": 0.4})
    assert single == expected[0]
    assert client.model() == inspector.model() and client.ready()


def test_an_audit_over_rest_gives_the_report_of_one_in_process(shapes, embedded, tmp_path):
    assert boxaudit.audit(shapes[0], url=embedded, out=tmp_path) == shapes[1].report


def test_one_bad_item_of_a_batch_fails_alone(url, queries):
    good = as_json(queries[0])
    items = [good, good | {"image": base64.b64encode(b"text").decode()}, good | {"annotations": [{}]}, None, good]
    results = httpx.post(f"{url}/v1/inspect/batch", json={"items": items}, timeout=60).json()["results"]
    assert results[0] == results[4] and "proposals" in results[0]
    assert [next(iter(result["errors"])) for result in results[1:4]] == ["image", "annotations[0].id", "body"]


def test_one_bad_request_of_a_torchserve_batch_fails_alone(model, queries):
    good = as_json(queries[0])
    handler = Handler()
    context = Context("boxaudit", str(model), None, 4, None, "0")
    form = {"image": bytearray(queries[0].image), "annotations": json.dumps(good["annotations"]), "name": good["name"]}
    batch = [{"body": good}, {"body": bytearray(b"{")}, {"body": good | {"image": "AAAA"}}, form]
    context.request_processor = [RequestProcessor({}) for _ in batch]
    handler.initialize(context)
    replies = handler.handle(batch, context)
    assert [context.get_response_status(index)[0] for index in range(4)] == [200, 422, 422, 200]
    assert replies[0] == replies[3]


LABEL = {"id": 1, "category": "disc", "bbox": [1, 2, 30, 40]}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"image": "not base64!"}, "image"),
        ({"image": "AAAA"}, "image"),
        ({"image": 7}, "image"),
        ({"annotations": None}, "annotations"),
        ({"annotations": [LABEL, LABEL | {"bbox": [1, 2, 3]}]}, "annotations[1].bbox"),
        ({"annotations": [LABEL | {"bbox": [1, 2, 3, 10**400]}]}, "annotations[0].bbox"),
        ({"annotations": [LABEL | {"category": 3}]}, "annotations[0].category"),
        ({"annotations": [LABEL] * (protocol.MAX_LABELS + 1)}, "annotations"),
        ({"unknown": json.loads("[" * 32 + "]" * 32)}, "body"),
        ({"method": "guess"}, "method"),
        ({"thresholds": {"nms_iou": 2}}, "thresholds.nms_iou"),
    ],
)
def test_a_bad_request_names_its_field(url, queries, change, field):
    response = httpx.post(f"{url}/v1/inspect", json=as_json(queries[0]) | change)
    assert (response.status_code, response.headers["Content-Type"]) == (422, "application/problem+json")
    assert list(response.json()["errors"]) == [field]


@pytest.mark.parametrize(
    ("method", "path", "options", "status"),
    [
        ("POST", "/v1/inspect", {"content": "[" * 10**5, "headers": {"Content-Type": "application/json"}}, 422),
        ("POST", "/v1/inspect", {"files": {"image": b"x"}, "data": {"annotations": "[1,"}}, 422),
        ("POST", "/v1/inspect", {"content": "text"}, 415),
        ("POST", "/v1/inspect/batch", {"json": {"items": [{}] * (protocol.MAX_BATCH + 1)}}, 422),
        ("GET", "/v1/inspect", {}, 405),
        ("GET", "/nothing", {}, 404),
    ],
)
def test_every_refusal_is_a_problem_document(embedded, method, path, options, status):
    response = httpx.request(method, embedded + path, **options)
    assert response.status_code == protocol.ProblemSchema().load(response.json())["status"] == status


def test_a_body_over_the_limit_is_refused_before_it_is_sent(embedded):
    with socket.create_connection(("127.0.0.1", httpx.URL(embedded).port), timeout=10) as connection:
        connection.sendall(b"POST /v1/inspect HTTP/1.1\r\nHost: x\r\nContent-Length: 999999999\r\n\r\n")
        reply = connection.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 413") and "128 MiB" in json.loads(reply.partition(b"\r\n\r\n")[2])["detail"]


def test_a_bad_label_is_a_finding_and_not_a_refusal(client, queries):
    inspection = client.inspect(queries[0].image, [LABEL | {"bbox": [9, 9, -4, 4]}, LABEL | {"category": "moon"}])
    assert [finding.code for finding in inspection.findings] == ["negative_size"]
    assert inspection.unchecked_classes == ("moon",)


def test_a_large_photograph_with_many_boxes_is_answered(client):
    photo = io.BytesIO()
    Image.linear_gradient("L").resize((8660, 5774)).save(photo, "JPEG")
    boxes = [LABEL | {"id": n, "bbox": [n % 100 * 86, n // 100 * 115, 80, 100]} for n in range(5000)]
    assert client.inspect(photo.getvalue(), boxes).width == 8660


def test_an_image_past_torchserves_default_limit_is_answered(client, queries):
    assert client.inspect(queries[0].image + bytes(8 * 2**20), []).width == 256


def test_the_openapi_document_is_valid_and_true(embedded, queries):
    document = httpx.get(f"{embedded}/openapi.json").json()
    validate(document)
    query = as_json(replace(queries[0], labels=(Label("a", "disc", (0, 0, 0, 0)), Label(1, "disc", (0, 0, 9, 9)))))
    for name, instance in {
        "Query": query,
        "Inspection": httpx.post(f"{embedded}/v1/inspect", json=query).json(),
        "ModelInfo": httpx.get(f"{embedded}/v1/model").json(),
    }.items():
        OAS31Validator(document | {"$ref": f"#/components/schemas/{name}"}).validate(instance)
    assert httpx.get(f"{embedded}/healthz").status_code == 200


def test_torchserve_says_when_java_is_missing(model, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", "--model", str(model), "--backend", "torchserve", "--port", "0"]) == 2
    assert "needs Java 17" in capsys.readouterr().err


def test_listening_beyond_loopback_must_be_asked_for(model, monkeypatch, capsys):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", "--model", str(model), "--host", "0.0.0.0"]) == 2
    assert "--no-auth" in capsys.readouterr().err


def test_an_unreachable_service_is_an_error_without_its_password(shapes, tmp_path):
    with socket.socket() as closed, pytest.raises(boxaudit.ServiceError, match="Cannot reach") as raised:
        closed.bind(("127.0.0.1", 0))
        boxaudit.audit(shapes[0], url=f"http://me:secret@127.0.0.1:{closed.getsockname()[1]}", out=tmp_path)
    assert "secret" not in str(raised.value) and not (tmp_path / "report.json").exists()


def test_schemathesis_finds_no_server_error(url, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json", "--checks", checks]
    run = subprocess.run(
        [*command, "--max-examples", "25", "--seed", "0"], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stdout


def test_metrics_count_what_the_worker_did(url, client, queries):
    def metrics():
        families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
        return Counter({(s.name, *s.labels.values()): s.value for family in families for s in family.samples})

    before = metrics()
    image = queries[0].image + b"metrics"
    proposals = [p for _ in range(3) for p in client.inspect(image, []).proposals if p.score >= 0.5]
    more = metrics() - before
    assert more["boxaudit_requests_total", "/v1/inspect", "200"] == 3
    assert [more["boxaudit_cache_lookups_total", result] for result in ("miss", "hit")] == [1, 2]
    assert [more["boxaudit_stage_seconds_count", stage] for stage in ("queue", "features", "scoring")] == [3, 1, 3]
    assert more["boxaudit_proposals_total", "missing"] == len(proposals) > 0


@pytest.mark.parametrize("headers", [{"Origin": "https://site.example"}, {"Host": "site.example:8000"}])
def test_with_no_key_another_site_cannot_use_it(embedded, headers):
    response = httpx.get(f"{embedded}/v1/model", headers=headers)
    assert response.status_code == 403 and "Access-Control-Allow-Origin" not in response.headers


ANYTHING = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=[]), max_size=5),
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(st.sampled_from(["size", "counts"]), inner),
    max_leaves=12,
)
ODD_LABEL = st.fixed_dictionaries(
    {
        "id": st.integers() | st.just("\ud800"),
        "category": st.sampled_from(["disc", "star", "", "\ud800"]),
        "bbox": st.lists(st.floats(-50, 300) | st.floats(), min_size=4, max_size=4) | st.just([0, 0, 256, 256]),
    },
    optional={"iscrowd": st.booleans(), "segmentation": ANYTHING},
)


@given(labels=st.lists(ODD_LABEL, max_size=5), method=st.sampled_from(METHODS))
def test_any_labels_on_a_real_image_are_answered_in_strict_json(embedded, queries, labels, method):
    """A generated request never holds an image, so schemathesis does not get this far."""
    body = json.dumps(as_json(queries[0]) | {"annotations": labels, "method": method})
    response = httpx.post(f"{embedded}/v1/inspect", content=body, headers={"Content-Type": "application/json"})
    assert "proposals" in json.loads(response.text, parse_constant=pytest.fail)
