"""A dataset as it was at a git commit."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from boxaudit.datasets.reading import DatasetFiles
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.images import SUFFIXES
from boxaudit_core.records import Dataset


@dataclass(frozen=True)
class History:
    """Every path is absolute, and below `top`."""

    top: Path
    # None before a repository's first commit.
    commit: str | None
    added: frozenset[Path]
    # Modified or deleted.
    changed: frozenset[Path]
    # What git tracks or would track.
    seen: frozenset[Path]

    @classmethod
    def since(cls, ref: str, dataset: Path) -> "History":
        """From where this branch left `ref`, so that what others have added to `ref` is no part of the batch."""
        top = Path(_git(dataset if dataset.is_dir() else dataset.parent, "rev-parse", "--show-toplevel").rstrip("\n"))

        def files(*arguments: str) -> frozenset[Path]:
            return frozenset(top / name for name in _git(top, *arguments, "-z").split("\0") if name)

        untracked, tracked = files("ls-files", "--others", "--exclude-standard"), files("ls-files")
        if ref == "HEAD" and not _git(top, "rev-list", "--all", "--max-count=1"):
            return cls(top, None, untracked | tracked, frozenset(), untracked | tracked)
        try:
            commit = _git(top, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
        except BoxauditError as error:
            raise BoxauditError(
                f"git knows no commit {ref!r}. In CI, fetch it: the checkout may be shallow."
            ) from error
        # A shallow checkout may lack the point where they parted.
        with suppress(BoxauditError):
            commit = _git(top, "merge-base", commit, "HEAD").strip()
        added, changed = (files("diff", commit, "--name-only", "--no-renames", f"--diff-filter={f}") for f in "Aa")
        return cls(top, commit, added | untracked, changed, untracked | tracked)

    def touched(self, file: Path) -> bool:
        return file in self.added or file in self.changed

    @contextmanager
    def earlier(self, files: DatasetFiles) -> Iterator[tuple[Dataset | None, Path]]:
        """The dataset then, if there was one to read, and the folder that stands in for `top`.

        That folder links to whatever has not changed, and to replaced images, whose old pixels are not needed.
        """
        with TemporaryDirectory(prefix="boxaudit-") as scratch:
            mirror = Path(scratch).resolve() / self.top.name
            restored = {file for file in self.changed if file.suffix.lower() not in SUFFIXES or not file.exists()}
            _link(self.top, mirror, self.added | restored, {p for file in self.added | restored for p in file.parents})
            if self.commit and restored:
                names = "\0".join(file.relative_to(self.top).as_posix() for file in restored)
                _git(self.top, "read-tree", self.commit, index=f"{scratch}/.index")
                checkout = "checkout-index", f"--prefix={mirror}/", "--force", "-z", "--stdin"
                _git(self.top, *checkout, index=f"{scratch}/.index", given=names)

            def then(path: str | Path) -> Path:
                return mirror / Path(path).relative_to(self.top) if Path(path).is_relative_to(self.top) else Path(path)

            others = {key: then(path) for key in ("images", "names") if (path := getattr(files, key))}
            try:
                old = replace(
                    files, dataset=then(files.dataset), images=others.get("images"), names=others.get("names")
                ).read()
            except DatasetError:
                old = None
            yield old, mirror


def _link(folder: Path, mirror: Path, left_out: frozenset[Path], entered: set[Path]) -> None:
    mirror.mkdir()
    for entry in folder.iterdir():
        if entry in entered and entry.is_dir():
            _link(entry, mirror / entry.name, left_out, entered)
        elif entry not in left_out and entry.name != ".git":
            (mirror / entry.name).symlink_to(entry)


def _git(folder: Path, *arguments: str, index: str | None = None, given: str = "") -> str:
    # A hook is given these as paths from the top of the repository, which `folder` need not be.
    own = {name: str(Path(os.environ[name]).absolute()) for name in ("GIT_DIR", "GIT_INDEX_FILE") if name in os.environ}
    own |= {"GIT_WORK_TREE": os.environ.get("GIT_WORK_TREE", str(Path.cwd()))} if "GIT_DIR" in own else {}
    own |= {"GIT_INDEX_FILE": index} if index else {}
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=os.environ | own, input=os.fsencode(given), capture_output=True
        )
    except FileNotFoundError as error:
        raise BoxauditError("--since needs git, which is not installed.") from error
    if done.returncode:
        raise BoxauditError(f"git {arguments[0]} failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
