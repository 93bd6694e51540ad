"""From what `data.train` names (files, folders, globs, buckets, hub data sets) to local files."""

import glob
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from vlmcore.config.data import Data
from vlmcore.config.fields import DATA_SUFFIXES, TAR_SUFFIXES, in_bucket
from vlmcore.data.hub_sets import hub_files
from vlmcore.data.image_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from vlmcore.data.samples import has_images, has_pairs, pairs_in
from vlmcore.data.text import reading
from vlmcore.errors import InputError
from vlmcore.hashing import digest
from vlmcore.store import buckets
from vlmcore.store.downloads import copy_of, fetch_file, original_of
from vlmcore.store.root import Store

_SPLIT_NAMES = {"train": ["train"], "eval": ["test", "validation", "valid", "val", "eval", "dev"]}
_SPLITS = [*_SPLIT_NAMES["train"], *_SPLIT_NAMES["eval"]]
_WORD = re.compile(r"[0-9a-f]{16,}|([^\W\d_]+)")  # a shard's name may have a hash
_HUB_SHARD = re.compile(r"([a-z]+)[\w.]*-\d+-of-\d+")  # the split is all before the numbers
_FILLERS = {"of", "part", "shard", "split", "set", "data", "dataset"}
_SAVED_FACTS = ("dataset_dict.json", "dataset_info.json", "state.json")
_MEDIA = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)

T = TypeVar("T")


@dataclass(frozen=True)
class DataFile:
    """A file of rows, or a folder of images that each have a text beside them."""

    path: Path
    name: str  # as short as it can be and still tell the run's files apart
    source: int = 0  # which of its split's sources named it
    left_out: tuple[str, ...] = field(
        default=(), compare=False
    )  # by that source, on its first file

    @property
    def suffix(self) -> str:
        return _suffix(self.path)

    @property
    def is_folder(self) -> bool:
        return self.path.is_dir()

    @property
    def folder(self) -> str:
        """Where its relative image paths start: in the bucket, if it came from one."""
        address = original_of(self.path)
        return address.rpartition("/")[0] if address else str(self.path.parent)

    def digest(self, store: Store) -> str:
        """A hash of its rows. `path` may be a folder, so use this and not the path's own hash."""
        if not self.is_folder:
            return store.file_digest(self.path)
        names = [name for names in pairs_in(self.path).values() for name in names]
        texts = [self.path / name for name in names if not name.lower().endswith(_MEDIA)]
        return digest([names, [store.file_digest(text) for text in texts if text.is_file()]])


Files = dict[str, list[DataFile]]
"""By split: `train`, and `eval` if there is one."""


def files_digest(files: Files, store: Store) -> str:
    listed = ((split, file) for split, own in files.items() for file in own)
    return digest(
        [[s, str(x.path), x.name, x.source, x.left_out, x.digest(store)] for s, x in listed]
    )


def find_files(data: Data) -> Files:
    """The files of `train`, and of `eval` if there is one."""
    held_out = _expand_all(data.eval, "eval", ())
    paths = {"train": _expand_all(data.train, "train", [p for p, _ in held_out]), "eval": held_out}
    everything = {path for found in paths.values() for path, _ in found}
    names_differ = len({path.name for path in everything}) == len(everything)
    root = os.path.commonpath([path.parent for path in everything])
    files: Files = {}
    for split, found in paths.items():
        unlisted = dict(enumerate(getattr(data, split)))
        for path, source in found:
            name = path.name if names_differ else str(path.relative_to(root))
            left_out = _left_out(unlisted.pop(source), everything) if source in unlisted else ()
            files.setdefault(split, []).append(DataFile(path, name, source, left_out))
    return files


def by_split(names: Mapping[T, Sequence[str]]) -> dict[str, list[T]]:
    """The files or sheets that are named for a split. `names` has each one's folders and stem.

    `test-00001` is, and so is `squad_test` beside `squad_train`, but not `unit_test_help`.
    """
    words = {item: [_words(name) for name in own] for item, own in names.items()}
    beside_train = [_without("train", w) for own in words.values() for w in own if "train" in w]
    found: dict[str, list[T]] = {}
    for item, own in words.items():
        splits = (
            split
            for name in own
            for split in _SPLITS
            if split in name and _without(split, name) in ([], *beside_train)
        )
        if split := next(splits, None):
            found.setdefault(split, []).append(item)
    return found if "train" in found else {}


def _words(name: str) -> list[str]:
    if (shard := _HUB_SHARD.match(name.lower())) and shard[1] in _SPLITS:
        return [shard[1]]
    return [word for word in _WORD.findall(name.lower()) if word and word not in _FILLERS]


def _without(split: str, words: list[str]) -> list[str]:
    return [word for word in words if word != split]


def _left_out(source: str, read: Collection[Path]) -> tuple[str, ...]:
    """The files of a folder or glob that no split reads, but for images and videos."""
    path = copy_of(source) if in_bucket(source) else Path(source)
    if not path.is_absolute() or path.is_file():
        return ()
    return tuple(
        str(file)
        for file in sorted(_within(path) if path.is_dir() else _matches(path))
        if file not in read
        and file.name not in _SAVED_FACTS
        and not (file.parent in read and file.suffix.lower() in (".txt", ".json"))
        and not file.name.startswith("~$")
    )


def _within(folder: Path) -> Iterator[Path]:
    """Its files at any depth, but for hidden ones, images and videos."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        shown = (name for name in names if not name.startswith("."))
        yield from (Path(parent, name) for name in shown if not name.lower().endswith(_MEDIA))


def _matches(pattern: Path) -> list[Path]:
    # The folders that exist are no pattern, though their names may hold brackets.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return [
        root / name
        for name in names
        if not name.lower().endswith(_MEDIA) and (root / name).is_file()
    ]


def _expand_all(
    sources: Sequence[str], split: str, held_out: Collection[Path]
) -> list[tuple[Path, int]]:
    return [(p, n) for n, source in enumerate(sources) for p in _expand(source, split, held_out)]


def _expand(source: str, split: str, held_out: Collection[Path]) -> list[Path]:
    if in_bucket(source):
        return _bucket_files(source, split, held_out)
    path = Path(source)
    if not path.is_absolute():
        return hub_files(source, split, partial(_pick_split, source, split))
    if path.is_file():
        _require_data_file(source, split)
        return [path]
    if (path / "dataset_dict.json").exists():
        splits = _saved(path / "dataset_dict.json", "splits")
        return _expand(str(path / _pick_split(source, split, splits)), split, ())
    if (path / "state.json").exists() and (path / "dataset_info.json").exists():
        return [path / file["filename"] for file in _saved(path / "state.json", "_data_files")]
    if path.is_dir():
        found = _own_split(_in_folder(path, takes_images=split == "eval"), path, split)
    elif glob.has_magic(source):
        found = _data_files(_matches(path))
    else:
        raise InputError(f"data.{split}: {path} does not exist")
    # A folder often holds the held-out file too, which must not be trained on.
    if found := [file for file in found if file not in held_out]:
        return found
    raise InputError(
        f"data.{split}: {path} has no data files ({', '.join(DATA_SUFFIXES)})"
        + ", and no image beside a .txt of the same name" * path.is_dir()
    )


def _in_folder(folder: Path, takes_images: bool) -> list[Path]:
    """Its own data files or else its subfolders'. Failing both, the folders that hold pairs, and
    at last those that hold images alone."""
    files = _data_files(list(folder.iterdir())) or _data_files(list(_within(folder)))
    if any(file.suffix.lower() != ".json" or not _is_beside_text(file) for file in files):
        return files
    inner = (path for path in folder.rglob("*/") if not _is_hidden(path.relative_to(folder)))
    folders = sorted({folder, *inner})
    bare = filter(has_images, folders) if takes_images else ()
    return [*filter(has_pairs, folders)] or files or [*bare]


def _is_beside_text(path: Path) -> bool:
    return path.with_suffix(".txt").exists()


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def _saved(path: Path, key: str) -> Any:
    """A fact that `save_to_disk` wrote beside the rows."""
    with reading(path) as raw:
        if not isinstance(facts := json.load(raw), dict) or key not in facts:
            raise ValueError(f"it lacks {key!r}, so `save_to_disk` did not write it")
    return facts[key]


def _require_data_file(source: str, split: str) -> None:
    # Excel saves tab-separated text as .txt. In a folder, such a file is more likely a README.
    if _suffix(Path(source)) not in (*DATA_SUFFIXES, ".txt"):
        raise InputError(
            f"data.{split}: {source} is not a kind of file that vlmflow reads. "
            f"Save it as one of {', '.join(DATA_SUFFIXES)}."
        )


def _own_split(files: list[Path], folder: Path, split: str) -> list[Path]:
    """A downloaded data set keeps all its splits in one folder, and names the files for them."""
    stems = {file: file.with_name(_stem(file)) if file.is_file() else file for file in files}
    named = by_split({file: stem.relative_to(folder).parts for file, stem in stems.items()})
    if len(named) < 2:
        others = [file for file in files if file not in named.get("train", ())]
        return others if others and split == "eval" else files
    if split == "eval":
        return named[_pick_split(str(folder), split, named)]
    held_out = {file for name, found in named.items() if name != "train" for file in found}
    return [file for file in files if file not in held_out]


def _data_files(paths: list[Path]) -> list[Path]:
    files = sorted(path for path in paths if _is_data(path) and path.is_file())
    # A workbook beside a file of its name is what that one was saved from.
    saved = {(file.parent, _stem(file)) for file in files if _suffix(file) != ".xlsx"}
    return _rows_or_shards(
        [
            file
            for file in files
            if _suffix(file) != ".xlsx" or (file.parent, _stem(file)) not in saved
        ]
    )


def _rows_or_shards(paths: list[Path]) -> list[Path]:
    """A tar file beside other data holds its images, unless img2dataset's notes are all that is."""
    shards = [path for path in paths if _suffix(path) in TAR_SUFFIXES]
    others = sorted(set(paths) - set(shards))
    stats = {shard.with_name(f"{shard.stem}_stats.json") for shard in shards}
    notes = stats | {shard.with_suffix(".parquet") for shard in shards}
    return shards if not others or (stats & set(others) and notes >= set(others)) else others


def _stored_data(listed: Iterable[buckets.Stored]) -> list[buckets.Stored]:
    by_path = {Path(stored.address): stored for stored in listed}
    return [by_path[path] for path in _rows_or_shards(list(filter(_is_data, by_path)))]


def _is_data(path: Path) -> bool:
    return not path.name.startswith((".", "~$")) and _suffix(path) in DATA_SUFFIXES


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _stem(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).stem


def _pick_split(source: str, split: str, available: Collection[str]) -> str:
    for name in _SPLIT_NAMES[split]:
        if name in available:
            return name
    raise InputError(f"data.{split}: {source} has the splits {', '.join(available)}. Name one.")


def _bucket_files(source: str, split: str, held_out: Collection[Path]) -> list[Path]:
    """The files are downloaded, and a folder's copy is then read like any folder."""
    try:
        if stored := buckets.find(source):
            _require_data_file(source, split)
            return [fetch_file(stored)]
        if _copy_folder(source):
            return _expand(str(copy_of(source)), split, held_out)
        matches = buckets.match(source) if glob.has_magic(source) else []
        if found := sorted(set(map(fetch_file, _stored_data(matches))) - set(held_out)):
            return found
    except buckets.RefusedError as error:
        raise InputError(f"data.{split}: {error}") from None
    raise InputError(
        f"data.{split}: {source} does not exist, or has no data files ({', '.join(DATA_SUFFIXES)})"
    )


def _copy_folder(address: str) -> bool:
    """Its subfolders may hold millions of images, so they are listed only if that is needed."""
    for deep in (False, True):
        listed = buckets.list_folder(address, deep)
        wanted = _stored_data(listed.values())
        if wanted and (deep or "dataset_dict.json" not in listed):
            current = set(map(fetch_file, wanted))
            copies = filter(Path.is_file, copy_of(address).glob("**/*" if deep else "*"))
            for deleted in set(filter(_is_data, copies)) - current:
                deleted.unlink(missing_ok=True)
            return True
    return False
