"""What each token of a pack is, and so what it sees."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from vlmcore.kernels.attention import Attention
from vlmcore.kernels.latent_visibility import Role, Visibility
from vlmcore.kernels.visibility import Restricted, Rule
from vlmcore.models.staged import StagedVisionModel


@dataclass(frozen=True)
class Structure:
    """It stays on the host, so that asking it never waits for the device."""

    lengths: list[int]
    roles: Tensor  # [tokens]
    groups: Tensor  # [tokens]: which of its row's helper images, or observations, a token is of
    visibility: Visibility
    masked: Tensor | None = None  # [tokens]: image tokens that the answer's text does not see

    @property
    def offsets(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    def where(self, *roles: Role) -> Tensor:
        return torch.isin(self.roles, self.roles.new_tensor(roles)).nonzero()[:, 0]

    def counts(self, indexes: Tensor) -> list[int]:
        """How many of these sorted indexes each row has."""
        return torch.searchsorted(indexes, torch.tensor(self.offsets)).diff().tolist()

    def latent_places(self) -> list[list[int]]:
        """Each row's latents, counted from the row's start."""
        rows = (self.roles == Role.LATENT).split(self.lengths)
        return [row.nonzero()[:, 0].tolist() for row in rows]

    def prefixes(self, lengths: Mapping[int, int]) -> tuple[Tensor, "Structure"]:
        """The first tokens of some rows: their indexes, and they as a pack."""
        offsets = self.offsets
        kept = torch.cat([offsets[row] + torch.arange(count) for row, count in lengths.items()])
        return kept, Structure(
            [*lengths.values()], self.roles[kept], self.groups[kept], self.visibility
        )

    def rule(self, device: torch.device) -> Rule | None:
        roles, groups = (x.to(device, non_blocking=True) for x in (self.roles, self.groups))
        return self.visibility.rule(
            roles, groups, None if self.masked is None else self.masked.to(device)
        )

    def attention(self, model: StagedVisionModel) -> Attention:
        if rule := self.rule(model.device):
            return model.ruled(Restricted(self.lengths, rule, model.device))
        return model.causal(self.lengths)


def blocks_of(roles: Tensor) -> Tensor:
    """For each token, how many latent blocks have begun."""
    return (roles == Role.LATENT_START).cumsum(0)
