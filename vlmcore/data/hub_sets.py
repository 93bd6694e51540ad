"""One split of a hub data set, which `datasets` downloads and caches as Arrow files."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from vlmcore.errors import InputError, describe
from vlmcore.hashing import digest

_Builders = Callable[[str | None], Any]  # by subset


def hub_files(source: str, role: str, pick: Callable[[list[str]], str]) -> list[Path]:
    """`source` is `owner/name[@revision][:subset][:split]`. With no split, `pick` chooses."""
    name, *choices = source.split(":")
    builders = partial(_builder, name, digest([source, role]))
    try:
        subset, chosen = _subset_and_split(name, choices, role, builders)
        builder = builders(subset)
        splits = [*map(str, builder.config.data_files or builder.info.splits)]
        if (chosen := chosen or pick(splits)) not in splits:
            nor = ", and no subset of that name" * (len(choices) == 1)
            raise InputError(
                f"data.{role}: {name} has the splits {', '.join(splits)}, not {chosen}{nor}"
            )
        _keep_only(builder, chosen)
        builder.download_and_prepare()
        return [Path(file["filename"]) for file in builder.as_dataset(chosen).cache_files]
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"data.{role}: {source} is no file or folder, and loading it from the hub failed "
            f"with {describe(error)}"
        ) from error


def _keep_only(builder: Any, split: str) -> None:
    """`load_dataset` would fetch every split, whichever it is asked for."""
    files = builder.config.data_files or {}
    folders = {Path(file).parent for file in files.get(split, ())}
    if hasattr(builder.config, "drop_labels") and len(folders) == 1:
        return  # only the other splits show whether this folder's name is a class
    for by_split in (files, builder.info.splits or {}):
        for other in [name for name in by_split if name != split]:
            del by_split[other]


def _builder(name: str, key: str, subset: str | None) -> Any:
    """With a cache of its own, since `datasets` takes a cached subset to have all its splits."""
    import datasets

    name, _, revision = name.partition("@")
    cache = Path(datasets.config.HF_DATASETS_CACHE, "vlmflow", key)
    try:
        return datasets.load_dataset_builder(
            name, subset, revision=revision or None, cache_dir=str(cache)
        )
    except Exception:  # the hub cannot be reached, which has many errors
        if revision:  # `datasets` would give whichever revision it cached last
            raise
        return datasets.load_dataset_builder(name, subset)  # as the user may have downloaded it


def _subset_and_split(
    name: str, choices: list[str], role: str, builders: _Builders
) -> tuple[str | None, str | None]:
    """One word after the name is a subset if the set has such a one, and otherwise a split."""

    def config_of(subset: str | None) -> Any:
        with suppress(ValueError):  # the set has no such subset, or no default one
            return builders(subset).config
        return None

    if len(choices) != 1:
        return (choices[0], choices[1]) if choices else (None, None)
    [word] = choices
    if config_of(word) is None:
        return None, word
    default = config_of(None)
    if default and default.name != word and word in (default.data_files or ()):
        raise InputError(
            f"data.{role}: {word} is both a subset of {name} and a split. Write "
            f"{name}:{word}:SPLIT, or {name}:{default.name}:{word}."
        )
    return word, None
