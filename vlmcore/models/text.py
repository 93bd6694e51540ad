"""A causal model in three stages: `embed`, `decode` and `head`. Llama and its kin run so."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor

from vlmcore.kernels.attention import Attention, Packed
from vlmcore.kernels.block_sparse import BlockSparse, RuledAttention
from vlmcore.kernels.reduction import Reduction
from vlmcore.models.attention import use_packed_attention
from vlmcore.models.causal import CausalModel, Scored
from vlmcore.models.generation import GREEDY, Decoder, Sampling
from vlmcore.models.packs import VisionPack
from vlmcore.models.stages import Inputs, States
from vlmcore.models.text_processing import TextProcessing, last_position


class TextModel(CausalModel):
    processing_class: ClassVar[Any] = TextProcessing

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        use_packed_attention(self.language_model.config)
        self.last_position = last_position(network.config)

    def embed(self, pack: VisionPack) -> Inputs:
        input_ids, positions = (
            x.to(self.device, non_blocking=True) for x in (pack.input_ids, pack.positions)
        )
        return Inputs(self.network.get_input_embeddings()(input_ids), positions)

    def score(
        self,
        pack: VisionPack,
        targets: Tensor,
        tokens: Tensor,
        routers: bool = False,
        inputs: Inputs | None = None,
    ) -> Scored:
        """`inputs` are the pack's, if it has been embedded already."""
        before, tokens = (x.to(self.device, non_blocking=True) for x in (targets - 1, tokens))
        inputs = inputs or self.embed(pack)
        states = self.decode(inputs, self.causal(pack.lengths), router_logits=routers)
        log_probs, is_top = self.head(states.last[before], tokens)
        return Scored(log_probs, is_top, states.router_logits)

    def reduce(
        self, pack: VisionPack, targets: Tensor, reduction: Reduction, inputs: Inputs | None = None
    ) -> Tensor:
        states = self.decode(inputs or self.embed(pack), self.causal(pack.lengths)).last
        before = (targets - 1).to(self.device, non_blocking=True)
        return self.head(states[before], reduction.to(self.device))[0]

    def answers(
        self, prompts: VisionPack, length: int, stop_ids: Sequence[int], sampling: Sampling = GREEDY
    ) -> list[list[int]]:
        decoder = Decoder(self, stop_ids, length, sampling)
        return decoder.generate(decoder.read(self.embed(prompts), prompts.lengths))

    def ruled(self, attention: RuledAttention) -> Attention:
        return BlockSparse(attention, self.device) if self.flex_attention else attention

    def causal(self, lengths: Sequence[int]) -> Attention:
        return Packed.of(lengths, causal=True, device=self.device)

    def decode(
        self,
        inputs: Inputs,
        attention: Attention,
        layers: Sequence[int] = (),
        at: Tensor | None = None,
        router_logits: bool = False,
    ) -> States:
        """Run the language model over a pack. `attention` says what each token sees.

        `layers` index transformers' `hidden_states`: 0 is the input, and the last is normed.
        They are kept only for the tokens `at`, or for all.
        """
        stack, where = self.language_model, slice(None) if at is None else at
        options: dict[str, Any] = {"output_router_logits": True} if router_logits else {}
        if inputs.deepstack and inputs.is_image is not None:
            options["visual_pos_masks"] = inputs.is_image[None]
            options["deepstack_visual_embeds"] = list(inputs.deepstack)
        kept = {0: inputs.embeds[where]} if 0 in layers else {}
        with ExitStack() as hooks:
            for layer in set(layers) - {0}:
                module = stack.norm if layer == len(stack.layers) else stack.layers[layer - 1]

                def keep(_module: Any, _args: Any, output: Tensor, layer: int = layer) -> None:
                    kept[layer] = output[0, where]

                hooks.enter_context(module.register_forward_hook(keep))
            output = stack(
                inputs_embeds=inputs.embeds[None],
                position_ids=inputs.positions[:, None].squeeze(0),
                use_cache=False,
                pack_attention=attention,
                **options,
            )
        chosen = torch.stack([kept[layer] for layer in layers]) if layers else None
        return States(output.last_hidden_state[0], chosen, getattr(output, "router_logits", None))
