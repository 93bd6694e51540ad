"""The frozen models' states that stages 2 and 3 align to."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from vlmcore.data.examples import Example, Examples
from vlmcore.kernels.latent_losses import pooled
from vlmcore.kernels.latent_visibility import Role
from vlmcore.models.processing.packs import PackedRows
from vlmcore.models.staged import StagedVisionModel
from vlmcore.precompute.computation import PackComputation
from vlmcore.recipes.monet.rollout import Rollout
from vlmcore.recipes.monet.structure import Structure
from vlmcore.recipes.monet.views import View
from vlmcore.store.tables import Value

ALIGNED = {  # the student's positions, by `align_at`
    "observations": (Role.OBSERVATION_START, Role.OBSERVATION),
    "latent_end": (Role.LATENT_END,),
    "latents": (Role.LATENT,),
}


@dataclass(frozen=True)
class Teacher(PackComputation):
    """A row's value is `states`: [layers, the student's aligned positions, width]."""

    version = 1
    schema: ClassVar[pa.Schema] = pa.schema([])  # type: ignore[misc]

    view: View
    fingerprint: str  # of the view's processor, which need not be the teacher's own
    layers: Sequence[int]
    align_at: str
    latent_size: int
    state_bytes: int  # of one layer at one position

    @property
    def settings(self) -> dict[str, Any]:
        return self.view.settings | {
            "monet.processing": self.fingerprint,
            "monet.layers": list(self.layers),
            "monet.align_at": self.align_at,
            "monet.latent_size": self.latent_size if self.align_at == "latents" else None,
        }

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        column = "observed" if self.align_at == "observations" else "helpers"
        each = self.latent_size if self.align_at == "latents" else 1
        positions = examples.column(column).astype(np.int64) * each
        return 256 + positions * len(self.layers) * self.state_bytes

    def collate(self, rows: list[Example]) -> tuple[PackedRows, Structure]:
        return self.view.pack(rows)

    def compute_pack(
        self, model: StagedVisionModel, rows: list[Example], collated: Any
    ) -> list[Value]:
        return [{"states": states.cpu()} for states in self.states(model, *collated)]

    @abstractmethod
    def states(
        self, model: StagedVisionModel, pack: PackedRows, structure: Structure
    ) -> list[Tensor]:
        """Each row's. An online teacher calls this too."""


class Representations(Teacher):
    """Stage 1's model reads the row with its helper images."""

    name = "monet_teacher_reps"

    def states(
        self, model: StagedVisionModel, pack: PackedRows, structure: Structure
    ) -> list[Tensor]:
        of_images = self.align_at != "observations"
        at = structure.where(*((Role.HELPER_IMAGE,) if of_images else ALIGNED["observations"]))
        attention = structure.attention(model)
        states = model.decode(model.embed(pack), attention, self.layers, at.to(model.device)).layers
        assert states is not None
        counts = structure.counts(at)
        rows = list(states.split(counts, 1))
        if not of_images:
            return rows
        return list(map(self._by_image, rows, structure.groups[at].split(counts)))

    def _by_image(self, states: Tensor, groups: Tensor) -> Tensor:
        if not len(groups):
            return states
        images = states.split(groups.unique_consecutive(return_counts=True)[1].tolist(), 1)
        if self.align_at == "latent_end":
            return torch.cat([image[:, -1:] for image in images], 1)
        return torch.cat([pooled(image, self.latent_size) for image in images], 1)


class Latents(Teacher):
    """Stage 2's model rolls its latents out, with the helper images in view."""

    name = "monet_teacher_latents"

    def states(
        self, model: StagedVisionModel, pack: PackedRows, structure: Structure
    ) -> list[Tensor]:
        rollout, at = Rollout(model, model.embed(pack), structure), structure.where(Role.LATENT)
        states = rollout.replay(rollout.latents, self.layers, at).layers
        assert states is not None
        return list(states.split(structure.counts(at), 1))
