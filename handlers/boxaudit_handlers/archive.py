"""Packs a model folder into a TorchServe archive."""

import shutil
import tempfile
from pathlib import Path

from model_archiver import ModelArchiver, ModelArchiverConfig

from boxaudit_core.runtime.storage import write_atomically
from boxaudit_engine.model.folder import FILES, FORMAT_VERSION, read_description

MODEL_NAME = "boxaudit"
CONFIG = Path(__file__).with_name("config.properties")
# One worker, since torch spreads each image over every core. A batch would hold a reviewer's answer back until
# an audit's images were done. The first start may download backbones.
_WORKERS = """
minWorkers: 1
maxWorkers: 1
batchSize: 1
responseTimeout: 300
startupTimeout: 900
"""


def package(model: Path, store: Path) -> Path:
    """Writes the archive, and TorchServe's configuration beside it unless one is there."""
    read_description(model)
    store.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        # Copied, because the archiver splits its list of files at commas.
        files = [str(shutil.copyfile(model / name, Path(scratch, name))) for name in FILES]
        # The archive holds no copy of the handler, so it works with whichever boxaudit is installed.
        entry = Path(scratch, "entry.py")
        entry.write_text(
            "from boxaudit_handlers.handler import Handler as Installed\n\nclass Handler(Installed): ...\n"
        )
        workers = Path(scratch, "workers.yaml")
        workers.write_text(_WORKERS)
        config = ModelArchiverConfig(
            model_name=MODEL_NAME,
            handler=str(entry),
            version=str(FORMAT_VERSION),
            extra_files=",".join(files),
            config_file=str(workers),
            export_path=scratch,
            force=True,
        )
        ModelArchiver.generate_model_archive(config)
        write_atomically(store / f"{MODEL_NAME}.mar", Path(scratch, f"{MODEL_NAME}.mar").read_bytes())
    if not (store / CONFIG.name).exists():
        shutil.copyfile(CONFIG, store / CONFIG.name)
    return store / f"{MODEL_NAME}.mar"
