"""A real Label Studio on loopback, and its editor in Chromium. `make test-label-studio` installs it and runs this."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from boxaudit.experiments import demo
from boxaudit_core.corrections.decisions import read_decisions
from conftest import WAIT_SECONDS, background, chromium, free_ports, wait_until

LOGIN = {"email": "reviewer@example.com", "password": "not-a-secret-1"}
CLASSES = "".join(f'<Label value="{name}"/>' for name in demo.SHAPES)
CONFIGS = {
    "one tag": f'<RectangleLabels name="box" toName="photo">{CLASSES}</RectangleLabels>',
    "two tags": f'<Rectangle name="box" toName="photo"/><Labels name="kind" toName="photo">{CLASSES}</Labels>',
}
OFFLINE = {
    "COLLECT_ANALYTICS": "false",
    "LATEST_VERSION_CHECK": "false",
    "FEATURE_FLAGS_OFFLINE": "true",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
}
# Label Studio builds its database when it first starts, which takes minutes on a busy machine.
START_SECONDS = 600
# Asking more often would take the server's time from the adapter that the test is waiting for.
POLL_SECONDS = 0.5
BROWSER_TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def studio_url(tmp_path_factory):
    (port,) = free_ports(1)
    folder = tmp_path_factory.mktemp("label-studio")
    command = [shutil.which("label-studio"), "start", "--no-browser", "--data-dir", folder]
    command += ["--internal-host", "127.0.0.1", "--port", str(port)]
    command += ["--username", LOGIN["email"], "--password", LOGIN["password"]]
    log = folder / "log"

    def has_started():
        assert server.poll() is None, log.read_text()
        return listens(port)

    with log.open("w") as output, background(command, env=os.environ | OFFLINE, stdout=output, stderr=output) as server:
        wait_until(has_started, seconds=START_SECONDS, interval=POLL_SECONDS)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def studio(studio_url):
    """A page that is logged in, an API client that shares its login, and a personal token."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium())
        page = browser.new_page(base_url=studio_url, viewport={"width": 1400, "height": 800})
        page.set_default_timeout(BROWSER_TIMEOUT_MS)
        # Block other hosts. With a function for a pattern, every request would stall while the test is in other code.
        page.route(re.compile(f"^(?!{re.escape(studio_url)})"), lambda route: route.abort())
        page.goto("/user/login/")
        for field, value in LOGIN.items():
            page.fill(f"[name={field}]", value)
        page.click("button[type=submit]")
        page.wait_for_url(lambda address: "login" not in address)

        cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
        hooks = {"response": [assert_success]}
        with httpx.Client(base_url=studio_url, cookies=cookies, timeout=WAIT_SECONDS, event_hooks=hooks) as api:
            yield page, api, api.post("/api/token/").json()["token"]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def assert_success(response):
    assert response.is_success, response.read()


def results(labels, config):
    for label in labels:
        x1, y1, x2, y2 = (100 * value / demo.SIZE for value in label.xyxy)
        region = {"id": f"r{label.id}", "to_name": "photo"}
        value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}
        if config == "one tag":
            yield region | {
                "from_name": "box",
                "type": "rectanglelabels",
                "value": value | {"rectanglelabels": [label.category]},
            }
        else:
            yield region | {"from_name": "box", "type": "rectangle", "value": value}
            yield region | {"from_name": "kind", "type": "labels", "value": value | {"labels": [label.category]}}


def open_task(page, project, task):
    # Open the list first: on a busy machine, a link straight to a task can leave a project's first visit half drawn.
    page.goto(f"/projects/{project}/data")
    page.locator(".lsf-table-row img").first.wait_for()
    page.wait_for_url(lambda address: "?tab=" in address)
    page.goto(f"{page.url}&task={task}")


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

    def wait_for_check(id, previous_key=None):
        """Wait for the adapter's last write to the task, which stores a new key. Return that key."""

        def new_key():
            meta = task(id)["meta"] or {}
            key = meta.get("boxaudit", {}).get("key")
            return None if key == previous_key else key

        return wait_until(new_key, interval=POLL_SECONDS)

    save(sound, clean[0].labels)
    kept = save(dismissed, clean[2].labels[1:])
    command = [sys.executable, "-m", "boxaudit", "label-studio", str(api.base_url), "--project", str(project)]
    command += ["--url", embedded]
    environment = os.environ | {"LABEL_STUDIO_API_KEY": token}
    with background([*command, "--decisions", tmp_path], env=environment):
        # Labels that were saved before the adapter started are checked.
        dismissed_key = wait_for_check(dismissed)
        assert task(dismissed)["predictions"]

        # So are those that are saved while it runs.
        first, *others = clean[1].labels
        wrong = next(name for name in demo.SHAPES if name != first.category)
        annotation = save(edited, [replace(first, category=wrong), *others])
        edited_key = wait_for_check(edited)
        assert task(edited)["predictions"]

        query = json.dumps({"ordering": ["-tasks:predictions_score"]})
        by_suspicion = api.get("/api/tasks/", params={"project": project, "query": query}).json()["tasks"]
        assert by_suspicion[-1]["id"] == sound and by_suspicion[1]["predictions_score"] > 0.5

        # The editor shows the fix and the reason.
        open_task(page, project, edited)
        page.get_by_text("boxaudit", exact=True).last.click()
        page.locator(".lsf-outliner-item").first.click()
        caption = page.get_by_text(f"Change it to {first.category}. Labelled {wrong}").first
        expect(caption).to_be_visible(timeout=BROWSER_TIMEOUT_MS)
        Path("build").mkdir(exist_ok=True)
        page.screenshot(path=f"build/label-studio, {config}.png")

        # Fixing the label removes the prediction.
        api.patch(f"/api/annotations/{annotation['id']}/", json={"result": list(results(clean[1].labels, config))})
        wait_for_check(edited, edited_key)
        assert not task(edited)["predictions"]
        page.reload()
        expect(page.locator(".lsf-outliner-item")).to_have_count(len(clean[1].labels), timeout=BROWSER_TIMEOUT_MS)
        expect(page.locator(".lsf-annotation-button")).to_have_count(1, timeout=BROWSER_TIMEOUT_MS)

        # Deleting a prediction dismisses it. The adapter notices when the task is next saved.
        selected = {"selectedItems": {"all": False, "included": [dismissed]}}
        api.post(f"/api/dm/actions?id=delete_tasks_predictions&project={project}", json=selected)
        assert task(dismissed)["annotations"][0]["result"] == kept["result"]
        api.patch(f"/api/annotations/{kept['id']}/", json={"result": kept["result"][::-1]})
        wait_for_check(dismissed, dismissed_key)

    # The dismissal holds in a later run, even one without the decisions file.
    subprocess.run([*command, "--once"], env=environment, check=True, timeout=WAIT_SECONDS)
    assert not task(dismissed)["predictions"] and not task(sound)["predictions"]
    assert [(d.verdict, d.type) for d in read_decisions(tmp_path / "decisions.jsonl")] == [("reject", "missing")]
