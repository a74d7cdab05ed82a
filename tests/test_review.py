"""The review page in a real Chromium, against the real server."""

import json
import re
import select
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import boxaudit
from audits import audit_with, proposal
from boxaudit_core.corrections import decisions
from boxaudit_core.formats import read_dataset
from boxaudit_core.statistics import intervals
from conftest import chromium
from test_formats import coco, write

# Names that would run as code if the page did not escape them.
CLASS = "<script>window.ran=1</script>"
FILE = "<script>window.ran=1<img src=x onerror=ran=1>.jpg"
BOXES = [[10, 20, 40, 40], [60, 10, 40, 40], [120, 30, 60, 60], [5, 70, 20, 20]]


def proposals(samples):
    (image,) = samples
    return [
        proposal(image, 0, CLASS, score=0.99),
        proposal(image, 1, score=0.9),
        proposal(image, 2, xyxy=(110, 20, 160, 80), score=0.8),
        proposal(image, None, "cat", (60, 60, 90, 90), score=0.7),
        proposal(image, 3, score=0.1),
    ]


@pytest.fixture
def audit(tmp_path):
    labels = coco([{"id": id, "bbox": bbox} for id, bbox in enumerate(BOXES)], [{"file_name": FILE}])
    labels["categories"] += [{"id": 1, "name": CLASS}, {"id": 2, "name": "dog"}]
    audit_with(write(tmp_path / "data", {FILE: None, "l.json": labels}), tmp_path / "audit", proposals)
    return tmp_path / "audit"


@contextmanager
def reviewing(audit):
    command = [sys.executable, "-m", "boxaudit", "review", audit, "--no-browser", "--reviewer", "tester"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            has_output, _, _ = select.select([process.stderr], [], [], 90)
            assert has_output, "The server did not start."
            yield re.fullmatch(r"Reviewing at (\S+)\n", process.stderr.readline())[1], process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium(), args=["--disable-quic", "--disable-gpu"])


@pytest.fixture
def page(browser):
    page = browser.new_page()
    faults = []
    page.on("pageerror", faults.append)
    yield page
    assert not faults and page.evaluate("window.ran") is None
    page.close()


def settle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def press(page, *keys):
    for key in keys:
        settle(page)
        page.keyboard.press(key)
    settle(page)


def choose(page, typed):
    expect(page.locator("#chooser input")).to_be_focused()
    page.keyboard.type(typed)
    page.keyboard.press("Enter")
    settle(page)


def on_screen(page, x, y):
    """Where a pixel of the image is on the screen."""
    point = page.evaluate("([x, y]) => new DOMPoint(x, y).matrixTransform(stage.getScreenCTM()).toJSON()", [x, y])
    return point["x"], point["y"]


def drag(page, start, end):
    page.mouse.move(*on_screen(page, *start))
    page.mouse.down()
    page.mouse.move(*on_screen(page, *end), steps=3)
    page.mouse.up()


def test_review_by_keyboard_reload_apply_and_read_back(page, audit, tmp_path):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    with reviewing(audit) as (url, process):
        page.goto(url)
        expect(page.locator("#fix")).to_have_text(f"Change cat to {CLASS}")
        expect(page.locator("#where")).to_contain_text(FILE)
        press(page, "a", "a", "z")
        expect(page.locator("#type")).to_have_text("spurious")
        press(page, "r")
        page.reload()
        expect(page.locator("#tally")).to_contain_text("50 % (1 of 2)")
        expect(page.locator("#type")).to_have_text("misplaced")
        press(page, "f")
        drag(page, (160, 80), (170, 85))
        page.keyboard.press("c")
        choose(page, "do")
        press(page, "a")
        drag(page, (100, 85), (115, 98))
        choose(page, "dog")
        press(page, "s")
        # The top of a queue is listed whatever its score, until the reviewer sets a lowest one.
        expect(page.locator("#score")).to_have_text("0.10")
        expect(page.locator("#tally")).to_contain_text(re.compile(r"may be \d+ to \d+ errors in all.*unconfirmed"))
        page.fill("[name=score]", "0.3")
        page.keyboard.press("Enter")
        expect(page.locator("#empty")).to_be_visible()
        settle(page)
        page.fill("[name=score]", "0")
        page.keyboard.press("Enter")
        expect(page.locator("#score")).to_have_text("0.10")
        # A decision that cannot be saved does not move the page on.
        process.kill()
        process.wait(30)
        press(page, "a")
        expect(page.locator("#problem")).to_contain_text("not saved")
        expect(page.locator("#score")).to_have_text("0.10")
    assert all(address.startswith((url, "data:")) for address in requested)

    assert {(d.by, d.at[:2]) for d in decisions.read_decisions(audit / decisions.FILE)} == {("tester", "20")}
    boxaudit.apply(audit, out=tmp_path / "fixed")
    labels = read_dataset(tmp_path / "fixed").samples[0].labels
    ids_and_classes = [(label.id, label.category) for label in labels]
    assert ids_and_classes == [(0, CLASS), (1, "cat"), (2, "dog"), (3, "cat"), (4, "dog")]
    assert labels[2].xyxy + labels[4].xyxy == pytest.approx((110, 20, 170, 85, 100, 85, 115, 98), abs=0.5)
    reviewed = boxaudit.evaluate(audit)["reviewed"][str(audit)]
    assert reviewed | {"errors": 0} == {"k": 4, "precision": 0.5, "errors": 0}


def test_the_random_sample_shows_no_suggestion_and_gives_an_error_rate(page, audit):
    with reviewing(audit) as (url, _):
        page.goto(url)
        press(page, "a")
        page.click("#mode-sample")
        expect(page.locator("#type")).to_have_text("any errors?")
        assert page.locator("#stage .draft, #stage .fixed").count() == 0
        page.mouse.click(*on_screen(page, 80, 30))
        press(page, "x", "a", "d")
        expect(page.locator("#tally")).to_contain_text("Error rate 25.0 %: 1 of 4 labels")
        expect(page.locator("#empty")).to_be_visible()


def test_another_site_can_neither_read_nor_write(audit):
    body = {"verdict": "reject", "rank": 0, "image": 0}
    with reviewing(audit) as (url, _):
        bare = str(httpx.URL(url).copy_with(path="/"))
        refused = [
            httpx.get(bare),
            httpx.get(f"{bare}guess/overview"),
            httpx.get(f"{url}overview", headers={"Host": "site.example"}),
            httpx.post(f"{url}decide", json=body, headers={"Origin": "http://site.example"}),
            httpx.post(f"{url}decide", content=json.dumps(body), headers={"Content-Type": "text/plain"}),
            httpx.post(f"{url}decide", json=body | {"rank": 99}),
        ]
        assert [response.status_code for response in refused] == [403, 403, 403, 403, 422, 404]
        assert not (audit / decisions.FILE).exists()
        assert "access-control-allow-origin" not in httpx.post(f"{url}decide", json=body).headers
    assert len(decisions.read_decisions(audit / decisions.FILE)) == 1


def test_decisions_survive_a_torn_write_a_new_audit_and_their_own_fixes(audit, tmp_path):
    def decide(url, rank, verdict, box=None):
        fix = box and {"category": "cat", "boxes": [box]}
        httpx.post(f"{url}decide", json={"verdict": verdict, "rank": rank, "image": 0, "fix": fix}).raise_for_status()

    with reviewing(audit) as (url, _):
        decide(url, 3, "accept", [60, 60, 90, 90])
        with (audit / decisions.FILE).open("a") as file:
            file.write('{"format_version": 1, "id"')
        decide(url, 1, "reject")
        decide(url, 2, "accept", [119, 29, 179, 89])

    def refitted(samples):
        first, second, _, missing, _ = proposals(samples)
        return [replace(missing, xyxy=(63, 61, 92, 90)), first, second]

    audit_with(tmp_path / "data", audit, refitted)
    with reviewing(audit) as (url, _):
        assert httpx.get(f"{url}overview").json()["verdicts"] == {"0": "accept", "2": "reject"}
        decide(url, 0, "reject")
        assert [change.action for change in boxaudit.apply(audit, dry_run=True).changes] == ["moved"]
        httpx.post(f"{url}undo", json={}).raise_for_status()
    outcome = boxaudit.apply(audit, out=tmp_path / "fixed", above=0.5)
    assert [change.action for change in outcome.changes] == ["relabelled", "moved", "added"]
    audit_with(tmp_path / "fixed", audit, lambda _: [])
    assert not boxaudit.apply(audit, dry_run=True).changes


@pytest.mark.parametrize(("images", "clumped"), [(10, False), (10, True), (60, False), (60, True)])
def test_the_interval_covers_the_true_rate_even_when_errors_come_in_clumps(images, clumped):
    rng = np.random.default_rng(0)
    covered = []
    widths = []
    for _ in range(500):
        labels = rng.integers(1, 20, images)
        error_rate = rng.choice([0.01, 0.41], images, p=[0.9, 0.1]) if clumped else 0.05
        errors = rng.binomial(labels, error_rate)
        estimate = intervals.estimate(list(zip(labels, errors, strict=True)))
        covered.append(estimate.low <= 0.05 <= estimate.high)
        widths.append(estimate.high - estimate.low)
    assert np.mean(covered) >= 0.93
    assert np.mean(widths) < 1.3 / images**0.5
