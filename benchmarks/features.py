"""A pack whose images' features an earlier step has stored."""

from dataclasses import replace

import torch

from vlmcore.models.processing.packs import PackedRows, PackImages
from vlmcore.models.staged import StagedVisionModel


@torch.no_grad()
def with_stored_features(model: StagedVisionModel, pack: PackedRows) -> PackedRows:
    """They wait on the host, as they do after a read. Reading is no more timed than decoding is."""
    assert pack.pixels
    features, deepstack = model.image_features(pack.pixels)
    stored = {"all": torch.stack([features, *deepstack]).cpu()}
    return replace(pack, pixels=None, images=PackImages(["all"], stored, {}))
