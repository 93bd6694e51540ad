"""What the recipes for causal models share."""

from functools import cached_property, partial
from typing import ClassVar, Generic, TypeVar

from vlmcore.config.data import Data
from vlmcore.config.evaluation import Decoding
from vlmcore.config.vision import VisionConfig
from vlmcore.data.examples import Example
from vlmcore.errors import InputError
from vlmcore.models.causal import CausalModel
from vlmcore.models.families.registry import STAGED, family_of
from vlmcore.models.feature_costs import features_pay, reads_of_an_image
from vlmcore.models.features import Features
from vlmcore.models.processing.staged import StagedProcessing
from vlmcore.models.processing.text import TextProcessing, last_position
from vlmcore.models.staged import StagedVisionModel
from vlmcore.steps.answerer import VisionAnswerer
from vlmcore.steps.encoding import VisionEncoder
from vlmcore.steps.planning import disk_needed
from vlmcore.steps.recipe import Recipe
from vlmcore.steps.train import Train

VisionConfigT = TypeVar("VisionConfigT", bound=VisionConfig)
ProcessingT = TypeVar("ProcessingT", bound=TextProcessing)


class CausalRecipe(Recipe[VisionConfigT], Generic[VisionConfigT, ProcessingT]):
    """A recipe for a causal model, which it sees as `processing` and as `family`."""

    needs: ClassVar[tuple[type[CausalModel], str]] = CausalModel, "a causal model"

    @cached_property
    def family(self) -> type[CausalModel]:
        family, (kind, words) = family_of(self.source), self.needs
        if not issubclass(family, kind):
            raise InputError(f"{self.config.recipe} needs {words}, not a {self.source.model_type}")
        return family

    @cached_property
    def processing(self) -> ProcessingT:
        return self.family.read_processing(self.source)

    @cached_property
    def packing(self) -> ProcessingT:
        """`processing` for the prepared rows, whose images' features may be stored."""
        return self.processing.reading(self.features)

    @cached_property
    def features(self) -> Features | None:
        if not self.processing.stores_features:
            return None
        wanted = self.config.precompute.image_features
        if not (wanted and self.keeps_its_tower()) or (
            wanted == "auto" and not self.features_pay()
        ):
            return None
        return Features(self.store, self.source, self.dtype, partial(disk_needed, self))

    @property
    def reads_an_image_once(self) -> bool:
        return issubclass(self.family, StagedVisionModel)

    def features_pay(self) -> bool:
        runs = 2 if self.is_of_a_sweep else 1  # at least
        reads = reads_of_an_image(self.prepared["train"].examples, runs * self.passes())
        return features_pay(self.source, self.dtype, reads, self.pins.flops)

    def passes(self) -> float:
        """At least how often the run reads a training row: to precompute, and to train."""
        return 2

    def keeps_its_tower(self) -> bool:
        """Whether every model of the run has the tower and projector of `source`."""
        return all(set(step.settings.parts) == {"language_model"} for step in self.steps_of(Train))

    @property
    def max_length(self) -> int:
        return min(self.config.data.max_length, self.processing.length_limit)

    def preview(self, example: Example) -> list[tuple[str, bool]]:
        return self.processing.preview(example["input_ids"], example["target"])

    def answerer(self, data: Data, decoding: Decoding) -> VisionAnswerer:
        reader = self.processing.image_reader(data)
        limit = min(data.max_length, last_position(self.processing.config) + 1)
        plain = VisionEncoder(self.processing, self.base.processing, reader, limit)
        return VisionAnswerer(decoding, plain.reading(data))


class VisionRecipe(CausalRecipe[VisionConfigT, StagedProcessing]):
    """One that steps in between a model's stages."""

    needs = StagedVisionModel, f"a vision-language model of type {', '.join(STAGED)}"
