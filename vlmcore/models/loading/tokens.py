"""The rows of added tokens, in the embedding table and in the head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vlmcore.kernels.logprobs import PLAIN
from vlmcore.models.loading.deferred import replace_weights
from vlmcore.models.modules.head import ChunkedHead
from vlmcore.models.source import AddedToken
from vlmcore.store.deferred import read

TOKEN_ROWS = "token_rows"


@torch.no_grad()
def add_rows(network: Any, tokens: Sequence[AddedToken]) -> None:
    """The tables grow only if they lack room. Spare rows are untrained, so they are set too."""
    if not tokens:
        return
    needed = 1 + max(token.id for token in tokens)
    tables = network.get_input_embeddings(), network.get_output_embeddings()
    changed = {x for table in (*tables, *per_layer_tables(network)) for x in table.parameters()}
    replace_weights(network, lambda x: read(x) if x in changed else x)
    if needed > min(len(table.weight) for table in tables):
        network.resize_token_embeddings(needed, mean_resizing=False)
    tables = network.get_input_embeddings(), network.get_output_embeddings()
    for module in (*tables, *per_layer_tables(network)):
        for token in (token for token in tokens if token.id < len(module.weight)):
            module.weight[token.id] = module.weight[token.spelling].float().mean(0)


def per_layer_tables(network: Any) -> list[nn.Embedding]:
    """Gemma 3n and 4 embed each token again for each layer."""
    return [own for name, own in network.named_modules() if name.endswith("embed_tokens_per_layer")]


def train_rows(network: Any, ids: list[int]) -> dict[str, list[int]]:
    """Let these rows of the frozen tables train. Returns PEFT's `trainable_token_indices`."""
    embedding = _Embedding(network.get_input_embeddings())
    stock = network.get_output_embeddings()
    head = _Head(stock, getattr(stock, "finish", PLAIN))
    for module in (embedding, head):
        module.register_buffer("token_ids", torch.tensor(ids), persistent=False)
        module.token_rows = nn.Parameter(read(module.weight)[ids].detach())
    if head.weight is embedding.weight:
        head.token_rows = embedding.token_rows
    network.set_input_embeddings(embedding)
    network.set_output_embeddings(head)
    names = (name.rpartition(".") for name, _ in network.named_parameters())
    return {module: ids for module, _, last in names if last == TOKEN_ROWS}


class _Embedding(nn.Embedding):
    token_ids: Tensor
    token_rows: nn.Parameter

    def __init__(self, stock: nn.Embedding) -> None:
        super().__init__(len(stock.weight), stock.embedding_dim, stock.padding_idx, device="meta")
        self.weight = stock.weight
        self.scale = getattr(stock, "embed_scale", None)  # Gemma's
        self.scale = self.scale and float(self.scale)

    def forward(self, ids: Tensor) -> Tensor:
        matches = ids[..., None] == self.token_ids
        own = matches.to(self.token_rows.dtype) @ self.token_rows
        found = torch.where(matches.any(-1, keepdim=True), own, super().forward(ids))
        return found if self.scale is None else found * found.new_full((), self.scale)


class _Head(ChunkedHead):
    token_ids: Tensor
    token_rows: nn.Parameter

    def table(self) -> Tensor:
        return self.weight.index_copy(0, self.token_ids, self.token_rows)
