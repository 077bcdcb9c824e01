"""Which files in a folder this program wrote. It replaces or deletes no others."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from rlhf.errors import UserError
from rlhf.runtime.storage import digest

NOTES = ("README.md", "config.yaml")
"""These only describe a result, so one that the user has edited stays, and the new one goes beside it."""


def files_under(path: Path) -> list[Path]:
    return sorted(file for file in (path, *path.rglob("*")) if file.is_file())


def log_stamp(first_line: bytes) -> str:
    """A log that is still growing is known by its first line."""
    return f"begins {hashlib.sha256(first_line.rstrip()).hexdigest()[:16]}"


def first_line(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(2**20)


@dataclass(frozen=True)
class Ledger:
    """`stamps` has the digest of each file that was written, by its path in `folder`.

    While a file is being replaced it has two, the old and the new, so that a kill leaves it known either way.
    """

    folder: Path
    stamps: dict[str, list[str]]

    def is_free(self, name: str) -> bool:
        """Whether writing there loses nothing of the user's."""
        path, known = self.folder / name, self.stamps.get(name, [])
        if not path.exists() and not path.is_symlink():
            return not any(parent.is_file() for parent in path.parents)
        return bool(known) and path.is_file() and (digest(path) in known or log_stamp(first_line(path)) in known)

    def under(self, name: str) -> list[str]:
        return [each for each in self.stamps if Path(each).is_relative_to(name)]

    def check(self, output: str) -> None:
        """Refuses a file or folder that could not be written. Files that the user added to a folder are no obstacle."""
        if written := self.under(output):
            for name in written:
                self.place_for(name)
        elif files_under(self.folder / output):
            raise self._obstacle(output)

    def place_for(self, name: str) -> str:
        if self.is_free(name):
            return name
        beside = Path(name).with_suffix(f".new{Path(name).suffix}").as_posix()
        if Path(name).name in NOTES and self.is_free(beside):
            return beside
        raise self._obstacle(beside if Path(name).name in NOTES else name)

    def _obstacle(self, name: str) -> UserError:
        cause = "has changed since rlhf wrote it" if name in self.stamps else "was not written by rlhf"
        return UserError(f"{self.folder / name} {cause}, and would be replaced: move it, or choose another --out")
