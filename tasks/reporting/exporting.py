"""A whole export: its files, the check of them, and its card. It appears only if it passes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vlmcore.config.promotion import CHECKED_ROWS, GgufType
from vlmcore.errors import DamagedError, InputError, RunError
from vlmcore.evaluation.promotion import Figures
from vlmcore.models.export import gguf
from vlmcore.models.export.folder import answer_limit, export, require_free
from vlmcore.models.families.registry import family_of
from vlmcore.models.source import EXPORT_NOTES, Source, export_notes
from vlmcore.steps.checking import ExportCheck, require_gguf
from vlmcore.steps.finding import recorded_settings, remembered_prompt
from vlmcore.store.files import remove, staged
from vlmcore.store.root import Store
from vlmcore.store.runs import RunRecord
from vlmflow.tasks.reporting.card import Card
from vlmflow.tasks.services.llama_server import llama_server
from vlmflow.tasks.services.progress import progress


@dataclass(frozen=True)
class Export:
    """`scored` is the model as its run left it, which the export's settings may have changed."""

    store: Store
    source: Source
    record: RunRecord | None
    name: str
    adapter: bool = False
    dtype: str = "auto"
    gguf: GgufType | None = None
    check_rows: int = CHECKED_ROWS
    scored: Source | None = None

    def write(self, folder: Path) -> dict[str, Any]:
        """Returns the `check`'s figures, or why it was `not_checked`."""
        require_free(self.source, folder)
        if self.gguf:
            require_gguf(self.source, self.gguf, bool(self.record and self.check_rows))
        card = Card(self.source, self.record, self.name, self.adapter, self.dtype, self.scored)
        with staged(folder) as draft:
            if self.gguf:
                draft.mkdir()
                self._write_stock(stock := draft / "stock")
                gguf.write_gguf(stock, draft, self.gguf, self._processing)
                (stock / EXPORT_NOTES).rename(draft / EXPORT_NOTES)
                remove(stock)
                served = gguf.server_arguments(Path(), self.name, self._processing)
                card = replace(card, gguf=self.gguf, llama_arguments=served)
            else:
                self._write_stock(draft)
            try:
                card = replace(card, check=self._check(draft))
            except (InputError, DamagedError) as error:
                card = replace(card, not_checked=str(error).partition("\n")[0].rstrip(".:"))
            (draft / "README.md").write_text(card.text(), "utf-8")
        return {"check": card.check and card.check.model_dump(), "not_checked": card.not_checked}

    @property
    def _processing(self) -> Any:
        family: Any = family_of(self.source)
        return family.read_processing(self.source)

    def _write_stock(self, folder: Path) -> None:
        source, record = self.source, self.record
        limit = answer_limit(record) if record else None
        export(source, folder, self.dtype, recorded_settings(source, record), self.adapter, limit)
        prompt = remembered_prompt(source, record)
        notes = export_notes(folder) | ({"prompt": prompt} if prompt else {})
        if notes or self.gguf:
            (folder / EXPORT_NOTES).write_text(json.dumps(notes, indent=2))

    def _check(self, folder: Path) -> Figures:
        if not self.record:
            raise InputError("no run of this store trained it")
        if not self.check_rows:
            raise InputError("no check was asked for")
        if self.adapter and self.source.is_quantised:
            raise InputError("it needs a base in 4 bits")
        check = ExportCheck(self.store, self.scored or self.source, self.record, self.check_rows)
        with progress("checking the export", "row") as bar:
            found = self._answered(check, folder, bar.advance)
        if found.gain is None:
            raise InputError("each of the held-out rows was trained on")
        if found.outcome == "worse":
            raise RunError(
                f"the export is worse than its run, and is not written. {found.said('the run')} "
                + "Choose a type with more bits. " * bool(self.gguf)
                + "`vlmflow export --check-rows 0` writes it unchecked."
            )
        return found

    def _answered(
        self, check: ExportCheck, folder: Path, on_rows: Callable[[int], None]
    ) -> Figures:
        if not self.gguf:
            return check.of_folder(folder, on_rows)
        assert self.record
        longest = self.record.data_report.get("lengths", {}).get("eval", {}).get("max", 0)
        room = 4 * (2 * longest + answer_limit(self.record))  # for four answers at once
        arguments = gguf.server_arguments(folder, "export", self._processing)
        arguments += ["--parallel", "4", "--ctx-size", str(room)]
        with llama_server([gguf.tool(gguf.SERVER), *arguments]) as address:
            return check.of_server(f"{address}#export", on_rows)
