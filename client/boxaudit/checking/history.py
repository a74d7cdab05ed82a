"""Asks git what has changed since a commit, and reads a dataset as it was then."""

import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from boxaudit.datasets.reading import DatasetFiles
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.images import SUFFIXES
from boxaudit_core.records import Dataset


@dataclass(frozen=True)
class History:
    """How the working tree differs from a commit. Every path is absolute, and below `root`."""

    root: Path
    # None before a repository's first commit.
    commit: str | None
    added: frozenset[Path]
    # Modified or deleted.
    changed: frozenset[Path]
    # The files that git tracks, or would track if they were added.
    visible: frozenset[Path]

    @classmethod
    def since(cls, ref: str, dataset: Path) -> "History":
        """Compare with the commit where this branch left `ref`, in the repository that holds the dataset."""
        folder = dataset if dataset.is_dir() else dataset.parent
        root = Path(_git(folder, "rev-parse", "--show-toplevel").rstrip("\n"))
        untracked = _git_files(root, "ls-files", "--others", "--exclude-standard")
        visible = untracked | _git_files(root, "ls-files")
        if ref == "HEAD" and not _git(root, "rev-list", "--all", "--max-count=1"):
            return cls(root, commit=None, added=visible, changed=frozenset(), visible=visible)

        commit = _merge_base(root, ref)
        diff = ("diff", commit, "--name-only", "--no-renames")
        added = _git_files(root, *diff, "--diff-filter=A")
        # In lower case, the filter means everything but additions.
        changed = _git_files(root, *diff, "--diff-filter=a")
        return cls(root, commit=commit, added=added | untracked, changed=changed, visible=visible)

    def touched(self, file: Path) -> bool:
        return file in self.added or file in self.changed

    def read_earlier(self, files: DatasetFiles) -> Dataset | None:
        """Read the dataset as it was at the commit. None if there was none to read.

        It is read from a temporary mirror of the repository, so its samples' paths cannot be opened afterwards.
        The paths in `unlabelled` are translated back to the working tree.
        """
        with TemporaryDirectory(prefix="boxaudit-") as scratch:
            mirror = Path(scratch).resolve() / self.root.name
            self._build_mirror(mirror, index_file=Path(scratch, ".index"))
            mirrored_files = replace(
                files,
                dataset=_rebased(files.dataset, self.root, mirror),
                images=_rebased(files.images, self.root, mirror) if files.images else None,
                names=_rebased(files.names, self.root, mirror) if files.names else None,
            )
            try:
                dataset = mirrored_files.read()
            except DatasetError:
                return None
        return replace(dataset, unlabelled=tuple(_rebased(image, mirror, self.root) for image in dataset.unlabelled))

    def _build_mirror(self, mirror: Path, index_file: Path) -> None:
        """Check out the files that have changed, and link to the rest.

        A replaced image is linked too, since its old pixels are not needed.
        """
        to_restore = {file for file in self.changed if file.suffix.lower() not in SUFFIXES or not file.exists()}
        left_out = self.added | to_restore
        real_folders = {parent for file in left_out for parent in file.parents}
        _link_tree(self.root, mirror, left_out, real_folders)
        if self.commit and to_restore:
            names = "\0".join(file.relative_to(self.root).as_posix() for file in to_restore)
            # A separate index leaves what the user has staged alone.
            _git(self.root, "read-tree", self.commit, index_file=index_file)
            checkout = ("checkout-index", f"--prefix={mirror}/", "--force", "-z", "--stdin")
            _git(self.root, *checkout, index_file=index_file, stdin=names)


def _merge_base(root: Path, ref: str) -> str:
    """The commit where this branch left `ref`, so that what others have added to `ref` is no part of the batch."""
    try:
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except BoxauditError as error:
        raise BoxauditError(f"git knows no commit {ref!r}. In CI, fetch it: the checkout may be shallow.") from error
    # A shallow checkout may lack the merge base. Then `ref` itself is used.
    with suppress(BoxauditError):
        commit = _git(root, "merge-base", commit, "HEAD").strip()
    return commit


def _rebased(path: str | Path, old_root: Path, new_root: Path) -> Path:
    """The same place below `new_root`. A path outside `old_root` stays as it is."""
    path = Path(path)
    return new_root / path.relative_to(old_root) if path.is_relative_to(old_root) else path


def _link_tree(folder: Path, mirror: Path, left_out: frozenset[Path], real_folders: set[Path]) -> None:
    """Fill `mirror` with links to the folder's entries. Those in `real_folders` are mirrored entry by entry."""
    mirror.mkdir()
    for entry in folder.iterdir():
        if entry in real_folders and entry.is_dir():
            _link_tree(entry, mirror / entry.name, left_out, real_folders)
        elif entry not in left_out and entry.name != ".git":
            (mirror / entry.name).symlink_to(entry)


def _git_files(root: Path, *arguments: str) -> frozenset[Path]:
    """Run a git command that lists files."""
    names = _git(root, *arguments, "-z").split("\0")
    return frozenset(root / name for name in names if name)


def _git(folder: Path, *arguments: str, index_file: Path | None = None, stdin: str = "") -> str:
    environment = _git_environment(index_file)
    try:
        process = subprocess.run(
            ["git", *arguments], cwd=folder, env=environment, input=os.fsencode(stdin), capture_output=True
        )
    except FileNotFoundError as error:
        raise BoxauditError("--since needs git, which is not installed.") from error
    if process.returncode:
        raise BoxauditError(f"git {arguments[0]} failed in {folder}: {os.fsdecode(process.stderr).strip()}")
    return os.fsdecode(process.stdout)


def _git_environment(index_file: Path | None) -> dict[str, str]:
    environment = dict(os.environ)
    # git gives a hook these paths relative to the repository's root, but we may run git in another folder.
    for name in ("GIT_DIR", "GIT_INDEX_FILE"):
        if name in environment:
            environment[name] = str(Path(environment[name]).absolute())
    if "GIT_DIR" in environment:
        environment.setdefault("GIT_WORK_TREE", str(Path.cwd()))
    if index_file is not None:
        environment["GIT_INDEX_FILE"] = str(index_file)
    return environment
