"""A file, a folder, a Hub data set or an object becomes tables. `datasets` says which files make a folder's split."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from rlhf.data.files import SUFFIXES, class_names, read_arrow, read_file, suffix_of
from rlhf.data.in_memory import InMemory, is_instance
from rlhf.data.objects import read_frame, read_records
from rlhf.data.tables import Table
from rlhf.errors import UserError

_MOST_NAMED = 20  # of the files that are not read
# `datasets` misses these unless they are in lower case and a word of their own, and then takes them for training.
_HELD_OUT = re.compile(r"(?!.*train).*(?<![a-z])(test|eval(uation)?|val(id(ation)?)?|dev|h[eo]ld.?out)(set)?(?![a-z])")


def read_source(source: str | InMemory, split: str | None, known: Collection[str]) -> list[Table]:
    """A name may end in `:subset`. `known` are column names, by which a table's header is found."""
    if isinstance(source, InMemory):
        return [_read_in_memory(str(source), source.rows, split)]
    path, subset = Path(source).expanduser(), ""
    if path.is_file():
        if split is not None:
            raise UserError(f"{source} is a single file, so it has no split named {split!r}.")
        return [read_file(path, known)]
    if not path.is_dir() and ":" in path.name:
        name, _, subset = source.rpartition(":")
        path = Path(name).expanduser()
    if path.is_dir():
        saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
        if saved and subset:
            raise UserError(f"{path} was written by save_to_disk, so it has no subset named {subset!r}.")
        return [_read_saved(source, path, split)] if saved else _read_folder(source, path, subset, split, known)
    if suffix_of(path) in SUFFIXES or source.startswith(("/", ".", "~")) or source.count("/") > 1:
        raise UserError(f"No such file or folder: {source}")
    return [_read_dataset(source, path.as_posix(), subset, split)]


def joined(tables: list[Table]) -> list[Table]:
    """Neighbours with the same columns are one table, so the answers to a prompt may lie in several files."""
    merged = []
    for _, group in groupby(tables, lambda table: (table.headers.keys(), table.classes)):
        first, *rest = run = list(group)
        source = f"{first.source} and {len(rest)} more" if rest else first.source
        rows, unused = [row for table in run for row in table.rows], sum((table.unused for table in run), ())
        merged.append(replace(first, source=source, rows=rows, unused=unused))
    return merged


@contextmanager
def _through_datasets(source: str) -> Iterator[Any]:
    import datasets

    try:
        yield datasets
    except Exception as error:  # the Hub client, Arrow and `datasets` share no base class
        raise UserError(f"{source} is not a file, and loading it as a data set failed: {error}") from None


def _read_saved(source: str, path: Path, split: str | None) -> Table:
    with _through_datasets(source) as datasets:
        dataset = datasets.load_from_disk(str(path))
    return _read_in_memory(source, dataset, split)


def _read_in_memory(source: str, rows: Any, split: str | None) -> Table:
    is_dataset = is_instance(rows, "datasets", "Dataset")
    if not isinstance(rows, dict) and split is not None and not (is_dataset and rows.split == split):
        raise UserError(f"{source} holds a single table, so it has no split named {split!r}.")
    if is_dataset or isinstance(rows, dict):
        return _table(source, rows, split)
    return read_records(source, rows) if isinstance(rows, list | tuple) else read_frame(source, rows)


def _read_dataset(source: str, name: str, subset: str, split: str | None) -> Table:
    with _through_datasets(source) as datasets:
        dataset = datasets.load_dataset(name, subset or None, split=split)
    return _table(source, dataset, split)


def _table(source: str, dataset: Any, split: str | None) -> Table:
    unused: tuple[str, ...] = ()
    if isinstance(dataset, dict):
        name = _choose(source, dataset, split)
        dataset, unused = dataset[name], tuple(f"the split {other}" for other in dataset if other != name)
    if dataset.format["type"] == "custom":  # its transform makes the rows, and Arrow holds them as they were before
        table = read_records(source, dataset)
    else:
        table = read_arrow(source, dataset.with_format("arrow").iter(1024))
    return replace(table, classes=class_names(dataset.features.to_dict()), unused=unused)


def _choose(source: str, splits: Collection[str], split: str | None) -> str:
    name = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if name not in splits:
        raise UserError(f"{source} has no split {name!r}. Set split to one of: {', '.join(splits)}.")
    return name


def _read_folder(source: str, path: Path, subset: str, split: str | None, known: Collection[str]) -> list[Table]:
    """Each file is read as if it had been named, and those that are not read are listed."""
    root = path.resolve()
    with _through_datasets(source) as datasets:
        splits, classes = _find_splits(datasets, root, subset)
    if not splits or any(suffix_of(file) not in SUFFIXES for files in splits.values() for file in files):
        return [_read_dataset(source, str(root), subset, split)]
    inside = (file.relative_to(root) for file in root.rglob("*") if file.is_file() and file.name != "README.md")
    unread = {file for file in inside if not any(part.startswith(".") for part in file.parts)}

    def read(name: str | None) -> list[Table]:
        files = [file.relative_to(root) for file in splits[_choose(source, splits, name)]]
        unread.difference_update(files)
        return [
            replace(table, classes=table.classes | classes) for table in (read_file(path / f, known) for f in files)
        ]

    first, *others = _sliced(source, split, read) if split and set(split) & set("[+") else read(split)
    skipped = sorted(file for file in unread if file.suffix not in ("", ".md", ".py"))
    if skipped and not (split or subset or "train" in splits):
        raise UserError(
            f"{source} has only the split {min(splits)!r}, and {skipped[0]} is not in it. "
            f"Name the file to read, or set split to {min(splits)}."
        )
    unused = [f"the file {file}" for file in sorted(unread)]
    if len(unused) > _MOST_NAMED:
        unused[_MOST_NAMED:] = [f"{len(unused) - _MOST_NAMED} more files"]
    return [replace(first, unused=(*first.unused, *unused)), *others]


def _find_splits(datasets: Any, root: Path, subset: str) -> tuple[dict[str, list[Path]], dict[str, list[str]]]:
    """The files of each split, and the class names that the folder's card gives to columns."""
    card = (root / "README.md").read_bytes() if (root / "README.md").is_file() else b""
    classes = {}
    if subset or b"\nconfigs:" in card or b" class_label:" in card:
        builder = datasets.load_dataset_builder(str(root), subset or None)
        classes = class_names((builder.info.features or datasets.Features()).to_dict())
        if subset or b"\nconfigs:" in card:
            return {str(name): list(map(Path, files)) for name, files in builder.config.data_files.items()}, classes

    def find(patterns: list[str]) -> list[Path]:
        return list(map(Path, dict.fromkeys(datasets.data_files.DataFilesList.from_patterns(patterns, str(root)))))

    readable = [file for file in find(["**"]) if suffix_of(file) in SUFFIXES]
    data = {file for file in readable if suffix_of(file) != ".txt"} or set(readable)  # beside tables, text is a note
    patterns = datasets.data_files.get_data_patterns(str(root))
    splits = {str(name): [file for file in find(each) if file in data] for name, each in patterns.items()}
    train = splits.get("train") or sorted(data.difference(*splits.values()))
    held_out = [file for file in train if _HELD_OUT.match(str(file.relative_to(root)).lower())]
    splits |= {"train": [file for file in train if file not in held_out], "test": splits.get("test") or held_out}
    return {name: files for name, files in splits.items() if files}, classes


def _sliced(source: str, split: str, read: Callable[[str], list[Table]]) -> list[Table]:
    """For a split such as `train[:10%]+test`."""
    tables = []
    for part in split.split("+"):
        name = part.partition("[")[0].strip()
        whole = read(name)
        with _through_datasets(source) as datasets:
            instruction = datasets.ReadInstruction.from_spec(part.strip())
            (bounds,) = instruction.to_absolute({name: sum(len(table.rows) for table in whole)})
        start, end = bounds.from_, bounds.to
        for table in whole:
            tables.append(replace(table, rows=table.rows[max(start, 0) : max(end, 0)]))
            start, end = start - len(table.rows), end - len(table.rows)
    return [table for table in tables if table.rows] or tables
