"""A file that says which objects each row's images hold, in place of a detector."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from vlmcore.data.json_stream import UNPARSABLE, fault
from vlmcore.data.rows import Image
from vlmcore.data.text import reading
from vlmcore.encodings import SAVE_AS_UTF_8
from vlmcore.errors import InputError, RowError
from vlmcore.recipes.chair_dpo.config import is_address
from vlmcore.store.root import Store

_FORMS = "a map from row ids to lists of class names, or COCO instance annotations"


@dataclass(frozen=True)
class ObjectsFile:
    """The class names for each row's id, or for each image's file."""

    path: Path
    digest: str
    objects: dict[str, list[str]]
    by_file_name: bool  # else by the row's id

    @property
    def names(self) -> set[str]:
        return {name for names in self.objects.values() for name in names}

    def of(self, row_id: Any, images: Sequence[Image]) -> list[str]:
        if self.by_file_name:
            what, keys = "image", [_file_name(image.source) for image in images]
        elif row_id is None:
            raise RowError(f"it has no id, by which {self.path.name} lists objects")
        else:
            what, keys = "id", [str(row_id).strip()]
            if keys[0] not in self.objects:  # pandas writes 12 as 12.0 in a column with a gap
                keys = [keys[0].removesuffix(".0")]
        if missing := [key for key in keys if key not in self.objects]:
            raise RowError(
                f"{self.path.name} (chair_dpo.objects) lacks its {what} {missing[0][:100]!r}. "
                f"It has others such as {next(iter(self.objects))[:100]!r}."
            )
        return sorted({name for key in keys for name in self.objects[key]})


def read_objects(path: Path, store: Store) -> ObjectsFile:
    try:
        return _read(path, store.file_digest(path))
    except OSError as error:
        raise InputError(f"chair_dpo.objects: {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"chair_dpo.objects: {error}") from None


@lru_cache(maxsize=1)  # COCO's own file takes many seconds
def _read(path: Path, digest: str) -> ObjectsFile:
    with reading(path) as raw:
        return _objects_file(path, digest, _parsed(raw))


def _parsed(raw: Any) -> Any:
    try:
        return json.load(raw)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno} column {error.colno}"
        raise ValueError(f"{fault(error)} at {place}. It should hold {_FORMS}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8. {SAVE_AS_UTF_8}") from None
    except RecursionError:
        raise ValueError(UNPARSABLE) from None


def _objects_file(path: Path, digest: str, content: Any) -> ObjectsFile:
    if not isinstance(content, dict) or not content:
        raise ValueError(f"it should hold {_FORMS}")
    if "images" in content and "annotations" in content:
        return ObjectsFile(path, digest, _coco(content), by_file_name=True)
    for key, names in content.items():
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"id {key[:100]!r} has {names!r:.50}, not a list of class names")
    objects = {key.strip(): names for key, names in content.items()}
    return ObjectsFile(path, digest, objects, by_file_name=False)


def _coco(content: dict[str, Any]) -> dict[str, list[str]]:
    try:
        classes = {category["id"]: category["name"].strip() for category in content["categories"]}
        files = {image["id"]: _file_name(image["file_name"].strip()) for image in content["images"]}
        pairs = [(item["image_id"], item["category_id"]) for item in content["annotations"]]
    except KeyError as error:
        raise ValueError(f"it lacks {error}, so it is not COCO's instances file") from None
    except (AttributeError, TypeError):
        raise ValueError("its images, annotations or categories are not COCO's") from None
    if not files:
        raise ValueError("it lists no images")
    found: dict[str, set[str]] = {}
    for name in files.values():
        if name in found:
            raise ValueError(f"two of its images are named {name!r}")
        found[name] = set()
    for number, (image, category) in enumerate(pairs, 1):
        if image not in files or category not in classes:
            raise ValueError(f"annotation {number} has an image or category that is not listed")
        found[files[image]].add(classes[category])
    return {name: sorted(names) for name, names in found.items()}


def _file_name(source: str | bytes) -> str:
    if not isinstance(source, str) or source.lower().startswith("data:"):
        raise RowError("an image has no file name, by which COCO's annotations are joined")
    if is_address(source) or source.lower().startswith("file://"):
        source = unquote(urlsplit(source).path)
    return source.replace("\\", "/").rpartition("/")[2]
