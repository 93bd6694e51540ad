"""Finds the fastest way to run a model that gives the stock model's results, by trying each."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from itertools import product
from typing import Any

import torch
from torch import nn
from transformers.utils import logging as transformers_logging

from vlmcore.errors import InputError, describe
from vlmcore.models.causal import CausalModel
from vlmcore.models.probe.narrow import (
    narrow_configs,
    random_network,
    sharing_weights,
    shorten_head,
)
from vlmcore.models.probe.reference import ProbeRow, StockReference, counted_calls
from vlmcore.models.route import Kind, Route
from vlmcore.models.source import Source
from vlmcore.models.stock import StockModel

_DIFFERS = "gives other results than the stock model"


class _NoNarrowCopyError(Exception):
    """No small copy of the model could be built and run."""


def find_route(
    source: Source, staged: type[CausalModel] | None, general: type[StockModel]
) -> Route:
    """Raises `InputError` for a model that `sft` would train wrongly."""
    with _quietly():
        if staged:
            try:
                probe = _Probe(source, staged)
                reference, route = probe.reference, Route(unfit=probe.unfit)
                takes_all = not probe.one_image and "text" not in probe.unfit
                if takes_all and not probe.fault(
                    route, reference.scores_agree, reference.answers_agree
                ):
                    return route.model_copy(
                        update={"unshardable": _separate_experts(reference.network)}
                    )
            except _NoNarrowCopyError:
                if staged.processing_class.takes_images:  # its own tests have to do
                    return Route()
            except Exception:  # the general adapter will meet it too, if it is the model's
                pass
        try:
            return _Probe(source, general).general_route()
        except _NoNarrowCopyError as error:
            why = f"nothing faster could be checked, since no small copy of it runs ({error})"
            return general.route.model_copy(update={"why": [why], "unshardable": why})


class _Probe:
    def __init__(self, source: Source, family: type[CausalModel]) -> None:
        self.source, self.family = source, family
        self.processing = family.read_processing(source)
        if not family.route.general and "image_splitting" in self.processing.settings:
            self.processing.apply({"image_splitting": False})  # tiles take most of the time
        self.unfit: dict[Kind, str] = {}
        self.one_image = False
        main: Kind = "image" if self.processing.takes_images else "text"
        try:
            samples = [ProbeRow.of(self.processing, main, number) for number in (0, 1)]
        except Exception as error:
            raise self._refusal(f"a row with {main} fails: {_brief(error)}") from error
        self.reference = self._first_copy_that_runs(samples)
        if self.processing.takes_images:
            self._add_other_kinds()
        if self.reference.looks_ahead():
            raise self._refusal("its tokens see later ones, so it could copy its answers")

    def fault(self, route: Route, *checks: Callable[[Any, Any], bool]) -> str | None:
        """Why the route may not be taken."""
        try:
            model, processing = self._on(route)
            return None if all(check(model, processing) for check in checks) else _DIFFERS
        except Exception as error:
            return f"fails ({_brief(error)})"

    def general_route(self) -> Route:
        route = Route(general=True, unfit=self.unfit, one_image=self.one_image)
        why, scores = [], self.reference.scores_agree
        if self.fault(route, scores):
            route = route.model_copy(update={"rows": "alone", "head": "whole"})
            if fault := self.fault(route, scores):
                raise self._refusal(f"even one row at a time {fault}")
            for name, options in _FASTER.items():
                for option, words in options.items():
                    faster = route.model_copy(update={name: option})
                    if not (fault := self.fault(faster, scores)):
                        route = faster
                        break
                    why.append(f"{words} {fault}")
        if fault := self.fault(route, self.reference.answers_agree):
            route = route.model_copy(update={"generates_alone": True})
            why.append(f"generating in batches {fault}")
        unshardable = _separate_experts(self.reference.network) or self._uneven_calls(route)
        return route.model_copy(update={"why": why, "unshardable": unshardable})

    def _on(self, route: Route) -> tuple[Any, Any]:
        processing = copy(self.processing)
        processing.route = route
        return self.family.taking(route)(sharing_weights(self.reference.network)), processing

    def _first_copy_that_runs(self, samples: list[ProbeRow]) -> StockReference:
        family, config, failures = self.family, self.processing.config, []
        for settings, short_head in product(narrow_configs(config), (True, False)):
            try:
                narrow = type(config).from_dict(copy(settings))
                network = random_network(family.auto_class, narrow, self.source.trust_remote_code)
                if short_head:
                    shorten_head(network)
                reference = StockReference(network)
                reference.add(samples)
                return reference
            except Exception as error:
                failures.append(_brief(error))
        raise _NoNarrowCopyError(failures[0])

    def _add_other_kinds(self) -> None:
        reference, processing = self.reference, self.processing
        if not reference.sees(ProbeRow.of(processing, "image", seed=1)):
            raise self._refusal("its answers do not depend on the image")
        try:
            reference.add([ProbeRow.of(processing, "image", images=2)])
        except Exception:
            self.one_image = True
        counts: dict[Kind, int] = {"text": 2}
        if processing.takes_videos:
            counts |= {"video": 1, "image and video": 1}
        for kind, count in counts.items():
            try:
                reference.add([ProbeRow.of(processing, kind, number) for number in range(count)])
            except Exception as error:
                self.unfit[kind] = _brief(error)

    def _uneven_calls(self, route: Route) -> str:
        """A rank with other images, or with a filler, must call each module as often."""
        model, processing = self._on(route)
        images = [sample for sample in self.reference.samples if sample.kind == "image"]
        counts, nothing = [], torch.zeros(0, dtype=torch.long)
        for rows in [images[:1], images[-1:]] if images else ():
            pack = processing.collate([x.ids for x in rows], [x.media for x in rows])
            with counted_calls(model) as calls:
                model.score(pack, nothing, nothing)
            counts.append(calls)
        is_even = all(calls == counts[0] for calls in counts)
        return "" if is_even else "it calls its vision modules once for each image"

    def _refusal(self, why: str) -> InputError:
        kind = self.source.model_type
        return InputError(f"vlmflow cannot train or run the {kind} in {self.source.folder}: {why}")


_FASTER = {
    "head": {"chunked": "the chunked head", "targets": "the head at the targets alone"},
    "rows": {"packed": "packing", "padded": "padding"},
}


def _separate_experts(network: nn.Module) -> str:
    lists = nn.ModuleList | nn.ModuleDict
    found = (n for n, m in network.named_modules() if isinstance(m, lists) and "experts" in n)
    return "it calls only the experts that its tokens choose" if any(found) else ""


def _brief(error: Exception) -> str:
    return (describe(error).strip() or type(error).__name__).splitlines()[0][:160]


@contextmanager
def _quietly() -> Iterator[None]:
    """It draws none of the run's random numbers, and its failed tries are not the user's."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(transformers_logging.CRITICAL)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.default_generator.manual_seed(0)
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)
