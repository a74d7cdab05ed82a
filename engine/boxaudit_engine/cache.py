"""A least-recently-used cache of arrays on disk, within a size limit."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load, save

from boxaudit_core.geometry import Array
from boxaudit_core.runtime.storage import write_atomically

MAX_BYTES = 8 * 2**30


def cache_home() -> Path:
    user_caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BOXAUDIT_CACHE") or user_caches / "boxaudit")


class DiskCache:
    def __init__(self, folder: Path | None = None, max_bytes: int = MAX_BYTES, max_entry: int = MAX_BYTES) -> None:
        """Entries over `max_entry` bytes are read if they are there, but not written."""
        self._folder = folder or cache_home() / "features"
        # Features reveal what is in an image, so only the user may read them.
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._max_bytes = max_bytes
        self._max_entry = max_entry
        # How many bytes may be written before the folder has to be measured again.
        self._room = 0
        self._lock = threading.Lock()

    def __contains__(self, key: str) -> bool:
        """Asking counts as a use, so the entry is not the next to be evicted."""
        with suppress(FileNotFoundError):
            os.utime(self._file(key))
            return True
        return False

    def get(self, key: str, compute: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        with suppress(FileNotFoundError, SafetensorError):
            if key in self:
                return load(self._file(key).read_bytes())
        arrays = compute()
        self.put(key, arrays)
        return arrays

    def put(self, key: str, arrays: dict[str, Array]) -> None:
        if sum(values.nbytes for values in arrays.values()) > self._max_entry:
            return
        data = save(arrays)
        with self._lock:
            if self._room < len(data):
                self._make_room()
            self._room -= len(data)
        write_atomically(self._file(key), data)

    def drop(self, key: str) -> None:
        self._file(key).unlink(missing_ok=True)

    def _file(self, key: str) -> Path:
        return self._folder / f"{key}.safetensors"

    def _make_room(self) -> None:
        """Evict the oldest entries until a tenth of the cache is free, so that the folder is seldom listed."""
        room = self._max_bytes // 10
        entries = []
        for file in self._folder.glob("*.safetensors"):
            with suppress(FileNotFoundError):
                entries.append((file.stat(), file))
        used = sum(stat.st_size for stat, _ in entries)
        for stat, file in sorted(entries, key=lambda entry: entry[0].st_mtime_ns):
            if used <= self._max_bytes - room:
                break
            file.unlink(missing_ok=True)
            used -= stat.st_size
        self._room = room
