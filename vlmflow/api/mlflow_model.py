"""What `mlflow.pyfunc.load_model("models:/NAME@champion")` gives. MLflow imports it by name."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vlmcore.config.run import ModelSettings
from vlmcore.models.source import resolve_model
from vlmcore.steps.finding import recipe_to_answer, settings_to_generate
from vlmcore.steps.recipe import Request
from vlmcore.store.root import Store


class Champion:
    """It answers as `vlmflow generate` does."""

    def __init__(self, folder: str) -> None:
        with TemporaryDirectory() as scratch, Store(Path(scratch)) as store:
            source = resolve_model(ModelSettings(path=str(Path(folder).absolute())), store)
            settings = json.dumps(settings_to_generate(source, None)).encode()
            self._recipe = recipe_to_answer(store, source, settings)
            _ = self._recipe.loaded

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[str]:
        """Takes prompts, or rows with a `question` and perhaps an `image` path, also as a table."""
        rows = model_input.to_dict("records") if hasattr(model_input, "columns") else model_input
        answers = []
        for row in rows if isinstance(rows, list) else [rows]:
            row = {"question": row} if isinstance(row, str) else row
            images = [Path(row["image"])] if isinstance(row.get("image"), str | Path) else []
            asked = Request(row["question"], images, (params or {}).get("max_new_tokens"))
            answers.append(self._recipe.answer(asked)["answer"])
        return answers


def _load_pyfunc(path: str) -> Champion:
    return Champion(path)
