"""The objects in each row's images, and the CHAIR score of each of its answers."""

from collections.abc import Collection

import pyarrow as pa

from vlmcore.data.examples import Examples
from vlmcore.hashing import digest
from vlmcore.recipes.chair_dpo.chair import Verdict
from vlmcore.recipes.chair_dpo.config import ChairDpo
from vlmcore.recipes.chair_dpo.detection import IMAGE_TOKENS
from vlmcore.steps.preference.rows import NUMBERS
from vlmcore.store.tables import Table

MEASURES = ("score", "chair_i", "recall")  # columns with a number for each answer


def by_image(rows: Examples) -> Examples:
    """A row for each image of each row."""
    views = []
    for index in range(max(map(len, rows.column("image_keys")), default=1)):
        having = rows.where(len(keys) > index for keys in rows.column("image_keys"))
        keys = [own[index] for own in having.column("image_keys")]
        same = {"image_index": [index] * len(keys), "tokens": [IMAGE_TOKENS] * len(keys)}
        views.append(having.with_columns({"image_index": pa.int32()}, key=keys, **same))
    return Examples.joined(views)


def without_images(rows: Examples, keys: Collection[str]) -> Examples:
    return rows.where(not any(key in keys for key in own) for own in rows.column("image_keys"))


def detected(rows: Examples, detections: Table, threshold: float) -> list[list[str]]:
    """The labels in each row's images."""

    def labels(key: str) -> list[str]:
        found = detections[key]
        return [n for n, x in zip(found["labels"], found["scores"], strict=True) if x > threshold]

    return [[name for key in keys for name in labels(key)] for keys in rows.column("image_keys")]


def by_text(rows: Examples) -> Examples:
    return rows.with_columns(key=[digest(list(texts)) for texts in rows.column("answers")])


def scored(rows: Examples, mentions: Table, method: ChairDpo) -> Examples:
    """With the `MEASURES`. `rows` are keyed `by_text`, and their `objects` are classes."""
    measures: dict[str, list[list[float]]] = {name: [] for name in MEASURES}
    for key, texts, present in zip(*map(rows.column, ("key", "answers", "objects")), strict=True):
        named = mentions[key]["mentions"] if len(texts) else []
        verdicts = [Verdict.of(own, present) for own in named]
        measures["score"].append(
            [v.score(method.chair_weight, method.recall_weight) for v in verdicts]
        )
        measures["chair_i"].append([verdict.chair_i for verdict in verdicts])
        measures["recall"].append([verdict.recall for verdict in verdicts])
    return rows.with_columns(dict.fromkeys(MEASURES, NUMBERS), **measures)
