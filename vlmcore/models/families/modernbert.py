"""ModernBERT, packed."""

from torch import Tensor

from vlmcore.models.masked import PackedMaskedModel


class ModernBert(PackedMaskedModel):
    """Its encoder, and the layer that comes before its head."""

    def before_head(self, states: Tensor) -> Tensor:
        return self.network.head(states)
