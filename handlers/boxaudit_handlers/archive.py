"""Packs a model folder into a TorchServe archive."""

import shutil
import tempfile
from pathlib import Path

from model_archiver import ModelArchiver, ModelArchiverConfig

from boxaudit_core.runtime.storage import write_atomically
from boxaudit_engine.model.folder import format_of, model_files, read_description

MODEL_NAME = "boxaudit"
CONFIG = Path(__file__).with_name("config.properties")
# There is one worker, because torch already spreads each image over every core. Requests are not batched, because a
# batch would delay a reviewer's answer until an audit's images were done. The first start may download backbones.
_WORKER_CONFIG = """
minWorkers: 1
maxWorkers: 1
batchSize: 1
responseTimeout: 300
startupTimeout: 900
"""
# The archive imports the handler and holds no copy of it, so it works with whichever boxaudit is installed.
_ENTRY_POINT = """\
from boxaudit_handlers.handler import Handler as Installed

class Handler(Installed): ...
"""


def package(model: Path, store: Path) -> Path:
    """Write the archive into `store`, with TorchServe's configuration unless one is there. Return its path."""
    # This raises if the folder holds no model that can be loaded.
    read_description(model)
    store.mkdir(parents=True, exist_ok=True)
    archive = store / f"{MODEL_NAME}.mar"
    with tempfile.TemporaryDirectory() as scratch:
        draft = _build_archive(model, Path(scratch))
        write_atomically(archive, draft.read_bytes())
    if not (store / CONFIG.name).exists():
        shutil.copyfile(CONFIG, store / CONFIG.name)
    return archive


def _build_archive(model: Path, scratch: Path) -> Path:
    # The archiver splits its list of files at commas, which the model's path may contain, so they are copied.
    copies = [str(shutil.copyfile(file, scratch / file.name)) for file in model_files(model)]
    entry_point = scratch / "entry.py"
    entry_point.write_text(_ENTRY_POINT)
    worker_config = scratch / "workers.yaml"
    worker_config.write_text(_WORKER_CONFIG)
    config = ModelArchiverConfig(
        model_name=MODEL_NAME,
        handler=str(entry_point),
        version=str(format_of(model)),
        extra_files=",".join(copies),
        config_file=str(worker_config),
        export_path=str(scratch),
        force=True,
    )
    ModelArchiver.generate_model_archive(config)
    return scratch / f"{MODEL_NAME}.mar"
