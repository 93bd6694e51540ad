"""A model that a run only asks, such as one that it evaluates, or its judge."""

import json
from typing import Any

from vlmcore.config.loading import build_config
from vlmcore.config.registry import RECIPES
from vlmcore.config.run import ModelSettings
from vlmcore.models.source import Source
from vlmcore.recipes.base import Recipe
from vlmcore.recipes.finding import find_model, settings_to_generate
from vlmcore.store.root import Store


def pinned_to_answer(store: Store, settings: ModelSettings) -> tuple[Source, bytes]:
    """The model and the settings that it generates under, for a run's pins."""
    source, record = find_model(store, settings)
    source.require_readable()
    return source, json.dumps(settings_to_generate(source, record)).encode()


def recipe_to_answer(store: Store, source: Source, settings: bytes) -> Recipe[Any]:
    """That which loads it as its training would, and knows its way of answering."""
    config = build_config(json.loads(settings) | {"model": {"path": "/"}, "data": {"train": "/"}})
    return RECIPES[config.recipe].recipe_class.of(config, store, source)
