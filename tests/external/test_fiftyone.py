"""The real FiftyOne, on a real MongoDB. `make test-fiftyone` installs both and runs this."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from boxaudit.experiments import demo
from conftest import background, free_ports

# It runs in FiftyOne's own environment, which has only the thin client.
SCRIPT = """
import json, sys
import fiftyone as fo
import boxaudit

folder, url = sys.argv[1:]
dataset = fo.Dataset.from_dir(
    dataset_type=fo.types.COCODetectionDataset, data_path=folder, labels_path=f"{folder}/labels.json",
    label_types="detections", label_field="ground_truth",
)
first, second, third = list(dataset)[:3]
wrong = first.ground_truth.detections[0]
right = wrong.label
wrong.label = "star" if wrong.label == "disc" else "disc"
dropped = second.ground_truth.detections.pop()
third.ground_truth = None
for sample in (first, second, third):
    sample.save()

def state(samples):
    before = dataset.values(["ground_truth.detections.label", "ground_truth.detections.bounding_box"])
    boxaudit.audit_fiftyone(samples, out=f"{folder}/out", url=url)
    assert before == dataset.values(["ground_truth.detections.label", "ground_truth.detections.bounding_box"])
    suspect = dataset.filter_labels("ground_truth", fo.ViewField("boxaudit_score") > 0.5)
    missing = dataset.filter_labels("boxaudit_missing", fo.ViewField("confidence") > 0.5)
    return {
        "suspect": suspect.values("ground_truth.detections.boxaudit_suggested_label"),
        "missing": missing.values("boxaudit_missing.detections.label"),
        "images": [score and round(score) for score in dataset.values("boxaudit_score")],
    }

found = state(dataset)
first.reload()
first.ground_truth.detections[0].label = right
first.save()
view = dataset.filter_labels("ground_truth", fo.ViewField("label") == right, only_matches=False)
print(json.dumps({"right": right, "dropped": dropped.label, "found": found, "after": state(view)}))
"""


def test_one_call_puts_scores_and_missing_objects_on_a_dataset(embedded, tmp_path):
    demo.make_dataset(tmp_path, 4, seed=1, error_rate=0)
    (port,) = free_ports(1)
    (tmp_path / "db").mkdir()
    database = [shutil.which("mongod"), "--dbpath", tmp_path / "db", "--port", str(port), "--nounixsocket"]
    settings = {
        "FIFTYONE_DATABASE_URI": f"mongodb://127.0.0.1:{port}",
        "FIFTYONE_DO_NOT_TRACK": "true",
        "HOME": str(tmp_path),
    }
    python = Path(shutil.which("fiftyone")).with_name("python")
    command = [python, "-c", SCRIPT, tmp_path, embedded]
    with background(database, stdout=subprocess.DEVNULL):
        output = subprocess.check_output(command, env=os.environ | settings, timeout=600)
    result = json.loads(output.splitlines()[-1])
    missing = [[result["dropped"]]]
    assert result["found"] == {"suspect": [[result["right"]]], "missing": missing, "images": [1, 1, None, 0]}
    assert result["after"] == {"suspect": [], "missing": missing, "images": [0, 1, None, 0]}
