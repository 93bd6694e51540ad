"""`detect`: how sure a detector is of each class in each image."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import pyarrow as pa
from PIL.Image import Image
from torch import nn
from transformers import AutoImageProcessor, AutoModelForObjectDetection
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

from vlmcore.config.run import ModelSettings
from vlmcore.data.examples import Example, Examples
from vlmcore.data.images import StoredImage, load
from vlmcore.errors import InputError
from vlmcore.models.base import Model
from vlmcore.models.source import Source, resolve_model
from vlmcore.precompute.computation import PackComputation
from vlmcore.recipes.chair_dpo.config import ChairDpo
from vlmcore.store.root import Store
from vlmcore.store.tables import Value

IMAGE_TOKENS = 1024  # about DETR's feature map, so that pack_tokens sets the batch


def find_detector(method: ChairDpo, store: Store) -> Source:
    settings = ModelSettings(path=method.detector, revision=method.detector_revision)
    source = resolve_model(settings, store)
    if source.model_type not in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES:
        raise InputError(f"{method.detector} is a {source.model_type}, not an object detector")
    if not any(source.folder.glob("*processor_config.json")):
        raise InputError(f"{source.folder} has no preprocessor_config.json")
    return source


class Detector(Model):
    """An object detector of transformers', with its image processor."""

    auto_class = AutoModelForObjectDetection
    processor: Any

    def confidences(self, images: list[Image]) -> list[dict[str, float]]:
        """For each image, the best score of each class that some box was given."""
        inputs = self.processor(images, return_tensors="pt")
        outputs, found = self.network(**inputs.to(self.device)), []
        if not outputs.logits.isfinite().all():  # the threshold below would drop such boxes
            raise ValueError("the detector's output is not finite")
        for boxes in self.processor.post_process_object_detection(outputs, threshold=0.0):
            ranked = sorted(zip(boxes["scores"].tolist(), boxes["labels"].tolist(), strict=True))
            found.append({self.network.config.id2label[label]: score for score, label in ranked})
        return found


class Detections(PackComputation):
    """The threshold is applied later, so that changing it detects nothing again."""

    name = "detections"
    version = 1
    schema = pa.schema([("labels", pa.list_(pa.string())), ("scores", pa.list_(pa.float32()))])

    def value_bytes(self, examples: Examples) -> list[int]:
        return [400] * len(examples)

    def load(self, source: Source, dtype: str, merge: bool) -> nn.Module:
        detector = Detector.load(source, dtype)
        detector.processor = AutoImageProcessor.from_pretrained(source.folder)
        return detector

    def weight_bytes(self, source: Source, dtype: str) -> int:
        return 0  # a detector is small, and is never spread

    def cut(self, examples: Sequence[Example], pack_tokens: int) -> list[list[int]]:
        """A batch holds images of one size, since padding would change what is detected."""
        sizes = [(image["width"], image["height"]) for image in map(_image, examples)]
        at_once, size_of = max(1, pack_tokens // IMAGE_TOKENS), sizes.__getitem__
        groups = [[*own] for _, own in groupby(sorted(range(len(sizes)), key=size_of), size_of)]
        return [own[at : at + at_once] for own in groups for at in range(0, len(own), at_once)]

    def collate(self, rows: list[Example]) -> list[Image]:
        return [load(_image(row)) for row in rows]

    def compute_pack(self, model: Detector, rows: list[Example], images: Any) -> list[Value]:
        return [{"labels": [*own], "scores": [*own.values()]} for own in model.confidences(images)]


def _image(example: Example) -> StoredImage:
    return example["images"][example["image_index"]]
