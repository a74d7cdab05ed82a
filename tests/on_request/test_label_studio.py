"""A real Label Studio on loopback, and its editor in Chromium. `make test-label-studio` installs it and runs this."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from boxaudit.experiments import demo
from boxaudit_core.corrections.decisions import read_decisions
from conftest import chromium, wait_until

LOGIN = {"email": "reviewer@example.com", "password": "not-a-secret-1"}
CLASSES = "".join(f'<Label value="{name}"/>' for name in demo.SHAPES)
CONFIGS = {
    "one tag": f'<RectangleLabels name="box" toName="photo">{CLASSES}</RectangleLabels>',
    "two tags": f'<Rectangle name="box" toName="photo"/><Labels name="kind" toName="photo">{CLASSES}</Labels>',
}
QUIET = {"COLLECT_ANALYTICS": "false", "LATEST_VERSION_CHECK": "false", "FEATURE_FLAGS_OFFLINE": "true"}
QUIET |= {"SENTRY_DSN": "", "FRONTEND_SENTRY_DSN": ""}


@pytest.fixture(scope="module")
def studio(tmp_path_factory):
    """A page that is logged in, a client with a personal token, and that token."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, folder = f"http://127.0.0.1:{port}", tmp_path_factory.mktemp("label-studio")
    command = [
        shutil.which("label-studio"),
        "start",
        "--no-browser",
        "--internal-host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["--data-dir", folder, "--username", LOGIN["email"], "--password", LOGIN["password"]]
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=os.environ | QUIET, stdout=log, stderr=log)
    try:
        wait_until(lambda: listens(port))
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium())
            page = browser.new_page(base_url=url, viewport={"width": 1400, "height": 800})
            page.route(lambda address: not address.startswith(url), lambda route: route.abort())
            page.goto("/user/login/")
            for field, value in LOGIN.items():
                page.fill(f"[name={field}]", value)
            page.click("button[type=submit]")
            page.wait_for_url(lambda address: "login" not in address)
            cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
            api = httpx.Client(base_url=url, cookies=cookies, timeout=60, event_hooks={"response": [succeeded]})
            yield page, api, api.post("/api/token/").json()["token"]
    finally:
        server.kill()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def succeeded(response):
    assert response.is_success, response.read()


def results(labels, config):
    for label in labels:
        x1, y1, x2, y2 = (100 * value / demo.SIZE for value in label.xyxy)
        region, value = (
            {"id": f"r{label.id}", "to_name": "photo"},
            {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1},
        )
        if config == "one tag":
            yield region | {
                "from_name": "box",
                "type": "rectanglelabels",
                "value": value | {"rectanglelabels": [label.category]},
            }
        else:
            yield region | {"from_name": "box", "type": "rectangle", "value": value}
            yield region | {"from_name": "kind", "type": "labels", "value": value | {"labels": [label.category]}}


@pytest.mark.parametrize("config", CONFIGS)
def test_a_wrong_label_gets_a_proposal_that_goes_when_it_is_fixed_or_dismissed(
    studio, embedded, clean, config, tmp_path
):
    page, api, token = studio
    view = f'<View><Image name="photo" value="$picture" maxWidth="520px"/>{CONFIGS[config]}</View>'
    project = api.post("/api/projects/", json={"title": config, "label_config": view}).json()["id"]
    for number, query in enumerate(clean[:3]):
        api.post(f"/api/projects/{project}/import", files={"file": (f"{number}.jpg", query.image)})
    sound, edited, dismissed = sorted(task["id"] for task in api.get(f"/api/tasks/?project={project}").json()["tasks"])

    def task(id):
        return api.get(f"/api/tasks/{id}/").json()

    def save(id, labels):
        return api.post(f"/api/tasks/{id}/annotations/", json={"result": list(results(labels, config))}).json()

    save(sound, clean[0].labels)
    kept = save(dismissed, clean[2].labels[1:])
    command = [sys.executable, "-m", "boxaudit", "label-studio", str(api.base_url), "--project", str(project)]
    command += ["--url", embedded, "--decisions", tmp_path]
    with subprocess.Popen(command, env=os.environ | {"LABEL_STUDIO_API_KEY": token}) as connected:
        try:
            wait_until(lambda: task(dismissed)["predictions"])
            first, *others = clean[1].labels
            wrong = next(name for name in demo.SHAPES if name != first.category)
            annotation = save(edited, [replace(first, category=wrong), *others])
            wait_until(lambda: task(edited)["predictions"])

            query = json.dumps({"ordering": ["-tasks:predictions_score"]})
            by_suspicion = api.get("/api/tasks/", params={"project": project, "query": query}).json()["tasks"]
            assert by_suspicion[-1]["id"] == sound and by_suspicion[1]["predictions_score"] > 0.5

            # The list first: on a busy machine, a link straight to a task can leave a project's first visit half drawn.
            page.goto(f"/projects/{project}/data")
            page.locator(".lsf-table-row img").first.wait_for(timeout=60_000)
            page.goto(f"{page.url}&task={edited}")
            page.get_by_text("boxaudit", exact=True).last.click(timeout=60_000)
            page.locator(".lsf-outliner-item").first.click()
            expect(page.get_by_text(f"Change it to {first.category}. Labelled {wrong}").first).to_be_visible()
            Path("build").mkdir(exist_ok=True)
            page.screenshot(path=f"build/label-studio, {config}.png")

            api.patch(f"/api/annotations/{annotation['id']}/", json={"result": list(results(clean[1].labels, config))})
            wait_until(lambda: not task(edited)["predictions"])
            page.reload()
            expect(page.locator(".lsf-outliner-item")).to_have_count(len(clean[1].labels), timeout=60_000)
            expect(page.locator(".lsf-annotation-button")).to_have_count(1)

            selected = {"selectedItems": {"all": False, "included": [dismissed]}}
            api.post(f"/api/dm/actions?id=delete_tasks_predictions&project={project}", json=selected)
            assert task(dismissed)["annotations"][0]["result"] == kept["result"]
            api.patch(f"/api/annotations/{kept['id']}/", json={"result": kept["result"][::-1]})
            wait_until(lambda: read_decisions(tmp_path / "decisions.jsonl"))
            time.sleep(3)
        finally:
            connected.kill()
    subprocess.run([*command[:-2], "--once"], env=os.environ | {"LABEL_STUDIO_API_KEY": token}, check=True)
    assert not task(dismissed)["predictions"] and not task(sound)["predictions"]
    assert [(d.verdict, d.type) for d in read_decisions(tmp_path / "decisions.jsonl")] == [("reject", "missing")]
