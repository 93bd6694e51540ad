"""`prepare`: check and tokenise each row once, and store the result as Arrow."""

import json
import multiprocessing
import os
import re
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import pyarrow as pa

from vlmcore.config.data import Data
from vlmcore.data.box_units import BoxUnits, Evidence, add_evidence, evidence_of, units_shown
from vlmcore.data.containers import read_records
from vlmcore.data.examples import COMMON_COLUMNS, Example, Examples
from vlmcore.data.findings import Findings
from vlmcore.data.headers import Skipped
from vlmcore.data.limits import measure
from vlmcore.data.overlap import overlap
from vlmcore.data.rows import Row
from vlmcore.data.shapes import Shapes
from vlmcore.data.sources import DataFile, Files, files_digest
from vlmcore.data.splitting import lot_of, side_of
from vlmcore.data.wording import wording_of
from vlmcore.errors import DamagedError, InputError, RowError, redact
from vlmcore.hardware import cpu_count
from vlmcore.hashing import digest
from vlmcore.lifeline import exit_with_owner
from vlmcore.store.arrow import read_arrow
from vlmcore.store.downloads import are_unchanged
from vlmcore.store.files import (
    MANIFEST,
    check,
    entries,
    publish,
    read_manifest,
    remove,
    seal,
    temporary_beside,
)
from vlmcore.store.root import Store

VERSION = 5
ROWS, REJECTED, WATCHED = "rows.arrow", "rejected.jsonl", "watched.json"
SECONDS_BEFORE_WORKERS = 5.0  # about what it costs to start them
_CHUNK_ROWS, _CHUNK_BYTES = 64, 2**23
_BATCH_BYTES = 2**24  # a read by position walks the file's batches, so they should be few
_UNSETTLED = ""  # stands among the watched files
_MAX_WORKERS = 16
_ROWS_FOR_BOXES = 5000  # are read for their boxes' units, however low `data.limit` is
_NOT_OF_READING = {"train", "eval", "eval_share", "weights", "max_length", "max_rejected"}
_LONG_WORD = re.compile(r"(\S{150})\S{50,}(\S{100})")
_LONGEST_REASON = 1000
_MOST_NAMED = 100


@dataclass
class Place:
    """Where a row came from. An encoder notes in `watched` each other file that it reads."""

    file: DataFile
    row: int
    watched: dict[str, list[int] | None] = field(default_factory=dict)

    def try_again_next_time(self) -> None:
        """For a failure that may pass, such as a download's. The result is then not reused."""
        self.watched[_UNSETTLED] = [time.time_ns()]


class Encoder(Protocol):
    """A recipe's way from a row to tokens. It must pickle, to reach worker processes."""

    @property
    def takes_images(self) -> bool: ...

    @property
    def takes_videos(self) -> bool: ...

    @property
    def needs_answer(self) -> bool:
        """If not, a row of a plain table may be a question alone."""

    @property
    def needs_question(self) -> bool:
        """If not, no model will read the row."""

    @property
    def schema(self) -> pa.Schema:
        """The columns that it adds to the common ones."""

    @property
    def description(self) -> dict[str, Any]:
        """Everything besides the row that affects the result."""

    def reading(self, data: Data) -> Self:
        """This encoder under the settings of `data` that need the model, such as `keep_tokens`."""

    def encode(self, row: Row, place: Place) -> list[Example]:
        """Mostly one. It raises `RowError` to set the row aside, and may add to `row.notes`."""


@dataclass(frozen=True)
class Prepared:
    """One split's encoded rows in the store, with its report."""

    folder: Path
    reused: bool = True
    side: tuple[str, float] | None = None  # under `data.eval_share`: the split, and that share
    longest: int | None = None  # keeps only so many rows
    most: int | None = None  # keeps so many, which are drawn by their lots
    left_out: tuple[str, ...] = ()  # files of its folders, which may come and go while it stands

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return read_manifest(self.folder / MANIFEST)

    @cached_property
    def examples(self) -> Examples:
        rows = Examples.of(read_arrow(self.folder / ROWS))
        rows = side_of(rows, *self.side) if self.side else rows
        if self.most and len(rows) > self.most:
            rows = rows.select(np.sort(np.argsort(rows.column("lot"), kind="stable")[: self.most]))
        if self.longest is None:
            return rows
        return rows.select(np.argsort(-rows.column("tokens"), kind="stable")[: self.longest])

    @cached_property
    def files(self) -> list[tuple[str, str, str]]:
        """The path, name and hash of each file that it was read from."""
        try:
            return read_manifest(self.folder.parent / MANIFEST)["description"]["files"]
        except DamagedError as error:
            raise DamagedError(
                f"{error}. `vlmflow run` mends what is damaged: run again."
            ) from None

    def rejected(self) -> Iterator[dict[str, Any]]:
        with (self.folder / REJECTED).open() as file:
            yield from map(json.loads, file)

    def is_damaged(self) -> bool:
        """Whether a file is missing or fails its checksum. Any other failure is raised."""
        try:
            check(self.folder)
        except DamagedError:
            return True
        return False

    def has_same_images(self) -> bool:
        return are_unchanged(self._watched)

    def is_current(self) -> bool:
        """Whether it is whole, and the images that it read are as they were."""
        return not self.is_damaged() and self.has_same_images()

    def is_settled(self) -> bool:
        return _UNSETTLED not in self._watched

    @cached_property
    def _watched(self) -> dict[str, list[int] | None]:
        return json.loads((self.folder / WATCHED).read_bytes())


def prepare(
    store: Store,
    data: Data,
    files: Files,
    encoder: Encoder,
    on_rows: Callable[[int], None] = lambda _: None,
    code: Mapping[str, str] | None = None,
) -> dict[str, Prepared]:
    """Prepare each split of `files`, which `find_files` lists, unless the store has it already."""
    encoder = encoder.reading(data)

    def read(data: Data, units: BoxUnits | None = None) -> dict[str, Prepared]:
        return {
            s: _prepare_split(store, data, own, encoder, on_rows, code or {}, units)
            for s, own in files.items()
        }

    try:
        before = files_digest(files, store)
    except PermissionError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
    seen = found = read(data)
    if data.limit and any(own.manifest["boxes"] for own in found.values()):
        seen = read(data.model_copy(update={"limit": max(data.limit, _ROWS_FOR_BOXES)}))
    if units := units_shown(own.manifest["boxes"] for own in seen.values()):
        found = read(data, units)
    for split, own in files.items():
        found[split] = replace(found[split], left_out=tuple(n for f in own for n in f.left_out))
    folders = [str(own.folder) for own in (*seen.values(), *found.values())]
    store.rows_read.append((data.train, data.eval, before, sorted(set(folders))))
    return _with_held_out(found, data.eval_share)


def reopen(
    store: Store, folders: Mapping[str, str], eval_share: float | None
) -> dict[str, Prepared]:
    """The rows that a run's record names."""
    return _with_held_out({s: Prepared(store.root / at) for s, at in folders.items()}, eval_share)


def _with_held_out(prepared: dict[str, Prepared], share: float | None) -> dict[str, Prepared]:
    if not (share and prepared):
        return prepared
    return {split: replace(prepared["train"], side=(split, share)) for split in ("train", "eval")}


def _as_read(prepared: dict[str, Prepared]) -> dict[str, Prepared]:
    """Without a held-out side, which was read as part of `train`."""
    return {s: found for s, found in prepared.items() if not (found.side and s == "eval")}


def require_usable(prepared: dict[str, Prepared], data: Data) -> None:
    for split, found in _as_read(prepared).items():
        read, kept = found.manifest["read"], found.manifest["rows"]
        if not read:
            raise InputError(f"data.{split}: {', '.join(getattr(data, split))} has no rows")
        if not kept or (read - kept) / read > data.max_rejected:
            counts: Counter[str] = Counter()
            first: dict[str, str] = {}
            for row in found.rejected():
                kind = re.sub(r"'[^']*'|\d+", "", row["reason"])  # whatever the path or count
                counts[kind] += 1
                first.setdefault(kind, f"  {row['file']} row {row['row']}: {row['reason']}")
            lines = [
                first[kind] + (f" ({count} rows like this)" if count > 1 else "")
                for kind, count in counts.most_common(5)
            ]
            raise InputError(
                f"data.{split}: {read - kept} of {read} rows are bad, and data.max_rejected "
                f"allows {data.max_rejected * 100:g}%:\n" + "\n".join(lines) + "\n"
                f"All are listed in {found.folder / REJECTED}"
            )
    if not all(len(found.examples) for found in prepared.values()):
        lots = np.concatenate([found.examples.column("lot") for found in prepared.values()])
        raise InputError(
            f"data.eval_share holds out {len(prepared['eval'].examples)} of {len(lots)} rows. Rows "
            f"of one image or prompt stay together, and these have {len(set(lots))}. Change the "
            "share, or give data.eval."
        )


def report(prepared: dict[str, Prepared]) -> dict[str, Any]:
    """What commands print about the rows."""
    splits, prepared = {s: found.examples for s, found in prepared.items()}, _as_read(prepared)
    manifests = {split: found.manifest for split, found in prepared.items()}
    read, kept, cut, tokens = (
        sum(manifest[name] for manifest in manifests.values())
        for name in ("read", "rows", "cut", "tokens")
    )
    rejected = (row for found in prepared.values() for row in found.rejected())
    findings = Findings()
    for manifest in manifests.values():
        findings.add(manifest)
    left_out = [
        *(part for manifest in manifests.values() for part in manifest.get("left_out", ())),
        *(name for found in prepared.values() for name in found.left_out),
    ]
    return findings.report() | {
        "not_read": _first_few(list(dict.fromkeys(left_out))),
        "rows": {"read": read, "kept": kept, "rejected": read - kept, "cut": cut}
        | {split: len(rows) for split, rows in splits.items()},
        "overlap": overlap(splits["train"], splits["eval"]) if len(splits) > 1 else None,
        "tokens": tokens,
        "prompt": _only_prompt(splits["train"]) if "train" in splits else None,
        "rejected": list(islice(rejected, 100)),
        "rejected_files": [
            str(found.folder / REJECTED) for found in prepared.values() if any(found.rejected())
        ],
    }


def _only_prompt(rows: Examples) -> str | None:
    """The question that every row asks of its image, if there is one."""
    if not (
        len(rows) and {"question", "images"} <= {*rows.table.column_names} and rows[0]["images"]
    ):
        return None
    questions = rows.table["question"].take(rows.positions).unique().to_pylist()
    return questions[0] if len(questions) == 1 else None


def newest_files(prepared: dict[str, Prepared]) -> list[dict[str, Any]]:
    """So that a reader can see which file arrived on which night."""
    found = []
    for split, own in _as_read(prepared).items():
        kept = {
            x["values"]: x["counts"] for x in own.examples.table["file"].value_counts().tolist()
        }
        for path, name, _ in (file for file in own.files if Path(file[0]).exists()):
            changed = datetime.fromtimestamp(Path(path).stat().st_mtime, UTC).isoformat()
            found.append(
                {"split": split, "file": name, "rows": kept.get(name, 0), "changed": changed}
            )
    return sorted(found, key=lambda file: file["changed"], reverse=True)[:_MOST_NAMED]


def _first_few(names: list[str]) -> list[str]:
    more = len(names) - _MOST_NAMED
    return [name.encode(errors="replace").decode() for name in names[:_MOST_NAMED]] + [
        f"{more:,} more"
    ] * (more > 0)


def _prepare_split(
    store: Store,
    data: Data,
    files: list[DataFile],
    encoder: Encoder,
    on_rows: Callable[[int], None],
    code: Mapping[str, str],
    box_units: BoxUnits | None,
) -> Prepared:
    contents = [[str(file.path), file.name, file.digest(store)] for file in files]
    entry = store.entry(
        "data",
        {
            "name": ", ".join(file.name for file in files[:3]),
            "version": VERSION,
            "files": contents,
            "sources": [file.source for file in files],
            "encoder": encoder.description,
            "box_units": box_units and vars(box_units),
            **code,
            **data.model_dump(exclude=_NOT_OF_READING),
        },
    )
    # An entry has a version for each state of the images, which only reading the rows reveals.
    for found in map(Prepared, filter(Path.is_dir, entries(entry.folder))):
        if found.is_damaged():
            remove(found.folder)  # else its replacement could not take its name
        elif found.has_same_images() and found.is_settled():
            entry.mend()
            return found
    entry.create()
    draft = temporary_beside(entry.folder / "version")
    try:
        draft.mkdir()
        encode = _ChunkEncoder(_shapes(data, encoder), encoder, box_units)
        left_out: list[str] = []
        chunks = _chunks(numbered_records(files, data, encoder, left_out.append))
        watched = _write(draft, _encode_all(encode, chunks), encode, on_rows, left_out)
        folder = entry.folder / digest(watched)[:20]
        publish(draft, folder)
    finally:
        remove(draft)
    return Prepared(folder, reused=False)


@dataclass
class _Encoded:
    batch: pa.RecordBatch
    rejected: list[dict[str, Any]]
    watched: dict[str, list[int] | None]
    findings: Findings
    boxes: Evidence


_Chunk = Sequence[tuple[Place, Any]]


@dataclass(frozen=True)
class _ChunkEncoder:
    shapes: Shapes
    encoder: Encoder
    box_units: BoxUnits | None

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*COMMON_COLUMNS, *self.encoder.schema])

    def __call__(self, chunk: _Chunk) -> _Encoded:
        kept, rejected, watched, findings = [], [], {}, Findings()
        boxes: Evidence = {}
        for place, record in chunk:
            signs: dict[str, str] = {}  # a row that is rejected gives them too
            where = {"file": place.file.name, "row": place.row}
            try:
                row = replace(self.shapes.parse(record), box_units=self.box_units, box_signs=signs)
                common = where | {"source": place.file.source, "wording": wording_of(row)}
                kept += [
                    example | common | {"lot": lot_of(row, example)}
                    for example in self.encoder.encode(row, place)
                ]
                findings.note(row, where)
            except RowError as error:
                rejected.append(where | {"reason": _reason(error)})
            watched.update(place.watched)
            add_evidence(boxes, evidence_of(signs, place.file.name, place.row))
        batch = pa.RecordBatch.from_pylist(kept, self.schema)
        return _Encoded(batch, rejected, watched, findings, boxes)


def _reason(error: RowError) -> str:
    """Short and printable, whatever value the message quotes."""
    text = _LONG_WORD.sub(r"\1…\2", redact(str(error)))
    if len(text) > _LONGEST_REASON:
        text = f"{text[: _LONGEST_REASON // 2]}…{text[-_LONGEST_REASON // 2 :]}"
    return text.encode(errors="replace").decode()


def numbered_records(
    files: list[DataFile], data: Data, encoder: Encoder, skipped: Skipped = lambda _: None
) -> Iterator[tuple[Place, Any]]:
    """Each record within `data.limit`, as its file has it."""
    is_header = _shapes(data, encoder).is_header

    def read(file: DataFile) -> Iterator[Any]:
        return read_records(
            file,
            is_header,
            quoted=data.quoted,
            skipped=lambda part: skipped(f"{file.name}: {part}"),
        )

    records = (
        (Place(file, number), record)
        for file in files
        for number, record in enumerate(read(file), 1)
    )
    return islice(records, data.limit)


def _shapes(data: Data, encoder: Encoder) -> Shapes:
    needs = encoder.needs_answer, encoder.needs_question
    return Shapes(data, encoder.takes_images, *needs, videos=encoder.takes_videos)


def _chunks(records: Iterator[tuple[Place, Any]]) -> Iterator[_Chunk]:
    chunk: list[tuple[Place, Any]] = []
    size = 0
    for place, record in records:
        try:
            size += measure(record)
        except RowError as error:
            record = error
        chunk.append((place, record))
        if len(chunk) == _CHUNK_ROWS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode_all(encode: _ChunkEncoder, chunks: Iterator[_Chunk]) -> Iterator[_Encoded]:
    """In order. Small inputs end here before any worker would have started."""
    started, workers = time.monotonic(), min(cpu_count(), _MAX_WORKERS)
    for chunk in chunks:
        yield encode(chunk)
        if workers > 1 and time.monotonic() - started >= SECONDS_BEFORE_WORKERS:
            break
    else:
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _start_worker, (encode, os.getpid())) as pool:
        ahead: deque[Future[_Encoded]] = deque()
        for chunk in chunks:
            ahead.append(pool.submit(_encode_in_worker, chunk))
            if len(ahead) > 4 * workers:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


_worker_encode: list[_ChunkEncoder] = []


def _start_worker(encode: _ChunkEncoder, owner_pid: int) -> None:
    import torch

    exit_with_owner(owner_pid)
    torch.set_num_threads(1)
    _worker_encode.append(encode)


def _encode_in_worker(chunk: _Chunk) -> _Encoded:
    return _worker_encode[0](chunk)


def _write(
    folder: Path,
    results: Iterator[_Encoded],
    encode: _ChunkEncoder,
    on_rows: Callable[[int], None],
    left_out: list[str],
) -> dict[str, Any]:
    """`left_out` fills as the rows are read."""
    totals = Counter(read=0, rows=0, cut=0, tokens=0)
    watched: dict[str, Any] = {}
    findings = Findings()
    boxes: Evidence = {}
    with (
        pa.ipc.new_file(folder / ROWS, encode.schema) as rows,
        (folder / REJECTED).open("w") as bad,
    ):
        waiting: list[pa.RecordBatch] = []
        size = 0
        for result in results:
            if size >= _BATCH_BYTES:
                rows.write_batch(pa.concat_batches(waiting))
                waiting, size = [], 0
            waiting.append(result.batch)
            size += result.batch.get_total_buffer_size()
            bad.writelines(f"{json.dumps(row)}\n" for row in result.rejected)
            watched.update(result.watched)
            findings.add(result.findings.tallies)
            add_evidence(boxes, result.boxes)
            read = len(result.batch) + len(result.rejected)
            totals.update(read=read, rows=len(result.batch))
            totals.update({name: sum(result.batch[name].to_pylist()) for name in ("cut", "tokens")})
            on_rows(read)
        if waiting:
            rows.write_batch(pa.concat_batches(waiting))
    (folder / WATCHED).write_text(json.dumps(watched))
    seal(folder, **totals, **findings.tallies, boxes=boxes, left_out=left_out)
    return watched
