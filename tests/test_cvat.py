"""The CVAT adapter against a stand-in server, whose routes, parameters and bodies are checked by cvat-sdk's own."""

import hmac
import json
import re
import sys
import threading
import time

import httpx
import pytest
from cvat_sdk.api_client import ApiClient, Configuration, models
from werkzeug import Request, Response
from werkzeug.serving import make_server

from boxaudit.cli.main import main
from boxaudit.experiments import demo
from boxaudit_core.corrections.decisions import read_decisions
from conftest import background, wait_until

SDK = ApiClient()
FIRST_FRAME = 10
ROUTES = {
    "jobs": SDK.jobs_api.list_endpoint,
    "job": SDK.jobs_api.retrieve_endpoint,
    "frame": SDK.jobs_api.retrieve_data_endpoint,
    "meta": SDK.jobs_api.retrieve_data_meta_endpoint,
    "annotations": SDK.jobs_api.retrieve_annotations_endpoint,
    "labels": SDK.labels_api.list_endpoint,
    "issues": SDK.issues_api.list_endpoint,
    "create": SDK.issues_api.create_endpoint,
    "comments": SDK.comments_api.list_endpoint,
}


def as_the_sdk_has_it(model, plain):
    """Raises on a field that the model does not know, or that has another type or value."""
    assert plain.keys() <= model.openapi_types.keys()
    return model._from_openapi_data(
        **json.loads(json.dumps(plain)), _configuration=Configuration(), _spec_property_naming=True
    )


class Server:
    """One job of four frames, the last of them deleted. The first has a wrong class, and the second lacks a label."""

    def __init__(self, queries):
        self.images = [query.image for query in queries[:4]]
        self.issues = []
        self.comments = []
        classes = [*demo.SHAPES]
        self.job = {"id": 7, "task_id": 3, "project_id": 2, "start_frame": FIRST_FRAME, "stop_frame": FIRST_FRAME + 3}
        self.job |= {"stage": "annotation", "state": "in progress", "mode": "annotation", "dimension": "2d"}
        self.job |= {"issues": {}, "labels": {}}
        self.labels = [{"id": 20 + number, "name": name} for number, name in enumerate(classes)]
        self.shapes = [
            {
                "type": "rectangle",
                "frame": FIRST_FRAME + n,
                "label_id": 20 + classes.index(one.category),
                "points": one.xyxy,
            }
            for n, query in enumerate(queries[:3])
            for one in query.labels
        ]
        self.wrong = self.shapes[0]
        self.wrong["label_id"] = 20 + (self.wrong["label_id"] + 1) % 4
        self.dropped = self.shapes.pop(len(queries[0].labels))
        # One object is a polygon, and one is where a track passes between two of its keys.
        tracked = self.shapes.pop()
        x1, y1, x2, y2 = self.shapes[-1]["points"]
        self.shapes[-1] |= {"type": "polygon", "points": [x1, y1, x2, y1, x2, y2]}
        keys = [(FIRST_FRAME + 2, 0, False), (FIRST_FRAME + 3, 30, True)]
        shapes = [
            {"type": "rectangle", "frame": f, "points": [v + d for v in tracked["points"]], "outside": o}
            for f, d, o in keys
        ]
        self.tracks = [{"frame": FIRST_FRAME + 2, "label_id": tracked["label_id"], "shapes": shapes}]

    @Request.application
    def __call__(self, request):
        if request.headers.get("Authorization") != "Bearer token":
            return Response(status=401)
        ((name, route),) = (
            (name, route)
            for name, route in ROUTES.items()
            if (route.settings["endpoint_path"].format(id=7), route.settings["http_method"])
            == (request.path, request.method)
        )
        assert request.args.keys() <= {*route.params_map["all"]}
        if name == "frame":
            assert all(request.args[key] in allowed.values() for (key,), allowed in route.allowed_values.items())
            return Response(self.images[int(request.args["number"]) - FIRST_FRAME])
        reply = self.reply(name, request)
        as_the_sdk_has_it(route.settings["response_schema"][0], reply)
        return Response(json.dumps(reply), content_type="application/vnd.cvat+json")

    def reply(self, name, request):
        if name == "create":
            issue = as_the_sdk_has_it(models.IssueWriteRequest, request.json).to_dict()
            self.comments.append({"id": len(self.comments), "issue": len(self.issues), "message": issue.pop("message")})
            self.issues.append(issue | {"id": len(self.issues), "resolved": False, "comments": {}})
            return self.issues[-1]
        if name == "meta":
            frames = [{"name": f"{n}.jpg", "related_files": 0} for n in range(4)]
            return {
                "chunks_updated_date": "2026-01-01T00:00:00Z",
                "frames": frames,
                "deleted_frames": [FIRST_FRAME + 3],
            }
        if name in ("job", "annotations"):
            return self.job if name == "job" else {"shapes": self.shapes, "tracks": self.tracks}
        # One result a page, with a link to the next that must not be followed.
        every = [self.job] if name == "jobs" else getattr(self, name)
        page = int(request.args["page"])
        following = "http://elsewhere.invalid/" if page < len(every) else None
        return {"count": len(every), "results": every[page - 1 : page], "next": following}


@pytest.fixture
def cvat(clean, monkeypatch):
    monkeypatch.setenv("CVAT_ACCESS_TOKEN", "token")
    server = Server(clean)
    http = make_server("127.0.0.1", 0, server)
    server.url = f"http://127.0.0.1:{http.port}"
    threading.Thread(target=http.serve_forever, daemon=True).start()
    yield server
    http.shutdown()


def test_each_proposal_is_an_issue_once_and_a_dismissal_becomes_a_decision(cvat, embedded, tmp_path):
    command = ["cvat", cvat.url, "--task", "3", "--url", embedded, "--decisions", str(tmp_path)]
    assert main(command) == main(command) == 0
    assert [(issue["job"], issue["frame"]) for issue in cvat.issues] == [(7, FIRST_FRAME), (7, FIRST_FRAME + 1)]
    assert cvat.issues[0]["position"] == pytest.approx(cvat.wrong["points"], abs=0.01)
    assert cvat.issues[1]["position"] == pytest.approx(cvat.dropped["points"], abs=5)
    assert [comment["message"].partition(":")[0] for comment in cvat.comments] == [
        "boxaudit wrong class",
        "boxaudit missing",
    ]

    cvat.shapes.append(cvat.dropped)
    for issue in cvat.issues:
        issue["resolved"] = True
    assert main(command) == main(command) == main(command[:-2]) == 0 and len(cvat.issues) == 2
    assert [(d.verdict, d.type, d.image) for d in read_decisions(tmp_path / "decisions.jsonl")] == [
        ("reject", "wrong_class", "0.jpg")
    ]


def test_a_wrong_token_is_named_and_not_shown(cvat, embedded, monkeypatch, capsys):
    monkeypatch.setenv("CVAT_ACCESS_TOKEN", "s3cret")
    assert main(["cvat", cvat.url, "--job", "7", "--url", embedded]) == 2
    message = capsys.readouterr().err
    assert "CVAT_ACCESS_TOKEN" in message and "s3cret" not in message


def test_a_signed_event_checks_a_job_that_is_handed_in(cvat, embedded, monkeypatch, tmp_path):
    monkeypatch.setenv("CVAT_WEBHOOK_SECRET", "shared")
    command = [sys.executable, "-m", "boxaudit", "cvat", cvat.url, "--project", "2", "--url", embedded, "--listen", "0"]
    body = json.dumps({"event": "update:job", "job": {"id": 7, "state": "completed"}}).encode()

    def send(secret):
        signature = f"sha256={hmac.new(secret, body, 'sha256').hexdigest()}"
        return httpx.post(url, content=body, headers={"X-Signature-256": signature}).status_code

    log = tmp_path / "log"

    def log_line(index):
        wait_until(lambda: log.read_text().count("\n") > index)
        return log.read_text().splitlines()[index]

    with log.open("w") as output, background(command, stderr=output):
        url = re.search(r"http://\S+", log_line(0))[0]
        assert send(b"shared") == 200
        time.sleep(1)
        cvat.job["state"] = "completed"
        assert send(b"guessed") == 401
        time.sleep(1)
        assert not cvat.issues
        for index, new_issues in ((1, 2), (2, 0)):
            assert send(b"shared") == 200
            assert log_line(index) == f"Job 7: {new_issues} new issues. Suspects that score under 0.5 are not shown."
