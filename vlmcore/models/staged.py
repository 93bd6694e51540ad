"""A causal model in three stages: `embed`, `decode` and `head`. Llama and its kin run so.

In a vision-language one, `embed` puts each image's features among the tokens.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from vlmcore.config.compute import Compute
from vlmcore.data.prefixes import PrefixTree
from vlmcore.kernels.attention import Attention, Packed
from vlmcore.kernels.block_sparse import BlockSparse, RuledAttention
from vlmcore.kernels.branches import Branched
from vlmcore.kernels.reduction import Reduction
from vlmcore.kernels.visibility import Rule
from vlmcore.models.base import AnyPart, Stack
from vlmcore.models.causal import CausalModel, Scored, SeesImages
from vlmcore.models.decoding.decoder import Decoder
from vlmcore.models.decoding.sampling import GREEDY, Answer, Prompt, Sampling
from vlmcore.models.decoding.stages import States
from vlmcore.models.modules.attention import use_packed_attention
from vlmcore.models.processing.packs import (
    Inputs,
    PackedRows,
    PackImages,
    Pixels,
    ReplyPack,
    Unseen,
)
from vlmcore.models.processing.text import TextProcessing, last_position


class StagedModel(CausalModel):
    """It runs the stock layers itself, so rows can be packed and prompts shared."""

    processing_class: ClassVar[Any] = TextProcessing
    gives_router_logits = True

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        use_packed_attention(self.language_model.config)
        self.last_position = last_position(network.config)

    def embed(self, pack: PackedRows) -> Inputs:
        input_ids, positions = (
            x.to(self.device, non_blocking=True) for x in (pack.input_ids, pack.positions)
        )
        return Inputs(self.network.get_input_embeddings()(input_ids), positions)

    def embedded(self, pack: PackedRows) -> PackedRows:
        return replace(pack, inputs=self.embed(pack))

    def score(
        self,
        pack: PackedRows,
        targets: Tensor,
        tokens: Tensor,
        routers: bool = False,
        evenly: bool = False,
    ) -> Scored:
        tree = PrefixTree.flat(pack.lengths) if routers else pack.prefixes()  # each row's balance
        states = self.decode(*self.arranged(self._inputs(pack), tree), router_logits=routers)
        before = states.last[self.places(tree, targets - 1)]
        log_probs, is_top = self.head(before, tokens.to(self.device, non_blocking=True), evenly)
        return Scored(log_probs, is_top, states.router_logits)

    def reduce(self, pack: PackedRows, targets: Tensor, reduction: Reduction) -> Tensor:
        states = self.decode(*self.arranged(self._inputs(pack), tree := pack.prefixes())).last
        return self.head(states[self.places(tree, targets - 1)], reduction.to(self.device))[0]

    def reduce_replies(self, replies: ReplyPack, reduction: Reduction) -> Tensor:
        return self.head(self.states_before(replies), reduction.to(self.device))[0]

    def states_before(self, replies: ReplyPack, rule: Rule | None = None) -> Tensor:
        """[reply tokens, width]: the last hidden state before each. A prompt passes once."""
        pack, counts = replies.pack, replies.counts.tolist()
        assert isinstance(pack, PackedRows)
        tree = pack.prefixes().with_branches(counts)
        states = self.decode(*self.arranged(self._inputs(pack), tree, rule)).last
        return states[self.places(tree, replies.before)]

    def answers(
        self,
        prompts: PackedRows,
        length: int,
        stop_ids: Sequence[int],
        sampling: Sampling = GREEDY,
        seeds: Sequence[int] = (),
        at_once: int | None = None,
    ) -> list[list[int]]:
        decoder = Decoder(self, stop_ids, length, sampling)
        prefill = decoder.read(self._inputs(prompts), prompts.lengths, prompts.prefixes())
        return decoder.generate(prefill, seeds, at_once)

    def answer_groups(
        self,
        processing: TextProcessing,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        compute: Compute,
    ) -> list[list[Answer]]:
        limit = max(prompt.limit for prompt in prompts)
        decoder = Decoder(self, processing.stop_ids, limit, sampling, keeps_scores=True)
        return decoder.answer_groups(processing, prompts, compute)

    def ruled(self, attention: RuledAttention) -> Attention:
        return BlockSparse(attention, self.device) if self.flex_attention else attention

    def causal(self, lengths: Sequence[int]) -> Attention:
        return Packed.of(lengths, causal=True, device=self.device)

    def arranged(
        self, inputs: Inputs, tree: PrefixTree, rule: Rule | None = None
    ) -> tuple[Inputs, Attention]:
        """For `decode`, with what rows have in common only once."""
        if tree.is_flat and not rule:
            return inputs, self.causal(tree.pieces)
        if tree.shares_tokens:
            assert not rule, "a rule counts all the rows' tokens"
            inputs = inputs.select(torch.from_numpy(tree.kept).to(self.device, non_blocking=True))
        return inputs, self.ruled(Branched(tree.pieces, tree.parents, self.device, rule))

    def places(self, tree: PrefixTree, tokens: Tensor) -> Tensor:
        """Where these of the rows' tokens are, once they are `arranged`."""
        return torch.from_numpy(tree.places)[tokens].to(self.device, non_blocking=True)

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
        kept = {0: inputs.embeds[where]} if 0 in layers else {}
        with ExitStack() as hooks:
            for layer in set(layers) - {0}:
                module = stack.norm if layer == len(stack.layers) else stack.layers[layer - 1]

                def keep(_module: Any, _args: Any, output: Tensor, layer: int = layer) -> None:
                    kept[layer] = output[0, where]

                hooks.enter_context(module.register_forward_hook(keep))
            # The stock stack would pick out the image tokens, for which the host must wait.
            for number, features in enumerate(inputs.deepstack):
                add = partial(_add_to_output, features)
                hooks.enter_context(stack.layers[number].register_forward_hook(add))
            output = stack(
                inputs_embeds=inputs.embeds[None],
                position_ids=inputs.positions[:, None].squeeze(0),
                use_cache=False,
                pack_attention=attention,
                **options,
            )
        chosen = torch.stack([kept[layer] for layer in layers]) if layers else None
        return States(output.last_hidden_state[0], chosen, getattr(output, "router_logits", None))

    def _inputs(self, pack: PackedRows) -> Inputs:
        return pack.inputs or self.embed(pack)

    def _score_replies(self, replies: ReplyPack) -> Tensor:
        tokens = replies.tokens.to(self.device, non_blocking=True)
        return self.head(self.states_before(replies), tokens)[0]


def _add_to_output(features: Tensor, _module: Any, _args: Any, output: Tensor) -> Tensor:
    return output + features


class StagedVisionModel(SeesImages, StagedModel):
    """A subclass names its `tower` and its `projector`."""

    tower: ClassVar[str]
    projector: ClassVar[tuple[str, ...]]
    read_on_host: ClassVar[tuple[str, ...]] = ()  # of the tower's inputs

    def image_features(self, pixels: Pixels) -> tuple[Tensor, list[Tensor]]:
        """[image tokens, width], and the same for each deepstack layer.

        A frozen tower needs no guard: nothing in it asks for a gradient, so none is recorded.
        """
        on_device = {
            name: x if name in self.read_on_host else x.to(self.device, non_blocking=True)
            for name, x in pixels.items()
        }
        output = self.network.model.get_image_features(**on_device, return_dict=True)
        deepstack = getattr(output, "deepstack_features", None) or ()
        return torch.cat(list(output.pooler_output)), [torch.cat(layer) for layer in deepstack]

    def blank_pixels(self) -> Pixels:
        """The smallest input that calls every module of the tower and projector."""
        side = self.network.config.vision_config.image_size
        return {"pixel_values": torch.ones(1, 3, side, side)}

    def embed(self, pack: PackedRows) -> Inputs:
        text, places = super().embed(pack), pack.image_places.to(self.device, non_blocking=True)
        embeds, positions = text.embeds, text.positions
        found = self._stored_or_encoded(pack.images) if pack.images else self._encoded(pack.pixels)
        if found is None:
            return text
        features, deepstack = found
        if pack.repeats is not None:
            repeats = pack.repeats.to(self.device, non_blocking=True)
            features, *deepstack = (x.index_select(0, repeats) for x in (features, *deepstack))
        assert not len(places) or len(features) == len(places), "tokens and features differ"

        def laid(over: Tensor, own: Tensor) -> Tensor:
            return over.index_copy(0, places, own[: len(places)].to(over.dtype))

        deepstack = [laid(torch.zeros_like(embeds), layer) for layer in deepstack]
        return Inputs(laid(embeds, features), positions, deepstack)

    def _encoded(self, pixels: Pixels | None) -> tuple[Tensor, list[Tensor]] | None:
        # Sharded ranks wait for each other in the tower, and a tuned projector needs a gradient.
        if pixels or self.in_lockstep or (torch.is_grad_enabled() and self._tunes_vision):
            return self.image_features(pixels or self.blank_pixels())
        return None

    def _stored_or_encoded(self, images: PackImages) -> tuple[Tensor, list[Tensor]] | None:
        assert not self._tunes_vision, "stored features need a frozen tower and projector"
        found, unseen = dict(images.stored), dict(images.unseen)
        for key in images.unseen:
            if self.feature_writer and (recent := self.feature_writer.recent(key)) is not None:
                found[key] = recent
                del unseen[key]
        for batch in self._tower_batches(unseen):
            found |= self._encode_and_keep(batch)
        if not images.keys:
            return None
        on_device = [found[key].to(self.device, non_blocking=True) for key in images.keys]
        features, *deepstack = torch.cat(on_device, 1)
        return features, deepstack

    def _tower_batches(self, unseen: dict[str, Unseen]) -> list[dict[str, Unseen]]:
        """Sharded ranks get equally many, so some may be empty."""
        if self.device.type != "cpu":
            return [unseen] if unseen or self.in_lockstep else []
        # Alone, an image has the same bits whatever else is stored, so a resumed run has too.
        count = torch.tensor(len(unseen))
        if self.in_lockstep:
            dist.all_reduce(count, dist.ReduceOp.MAX)
        return [{key: image} for key, image in unseen.items()] + [{}] * (int(count) - len(unseen))

    def _encode_and_keep(self, batch: dict[str, Unseen]) -> dict[str, Tensor]:
        if not batch:
            self.image_features(self.blank_pixels())
            return {}
        pixels = self.processing_class.joined([x.pixels for x in batch.values()])
        features, deepstack = self.image_features(pixels)
        joined, tokens = torch.stack([features, *deepstack]), [x.tokens for x in batch.values()]
        if self.feature_writer:
            self.feature_writer.add(list(batch), tokens, joined)
        return dict(zip(batch, joined.split(tokens, 1), strict=True))

    @classmethod
    def part_of(cls, name: str) -> AnyPart:
        if f"{name}.".startswith(tuple(f"{prefix}." for prefix in cls.projector)):
            return "projector"
        return "vision_tower" if f"{name}.".startswith(f"{cls.tower}.") else "language_model"

    def stacks(self) -> list[Stack]:
        if "vision_tower" not in self.trained_parts():
            return super().stacks()
        return [
            *super().stacks(),
            Stack.of(self.network.config.vision_config, self.patches_a_token),
        ]

    @property
    def patches_a_token(self) -> int:
        return 1
