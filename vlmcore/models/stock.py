"""The general adapter: any causal model, through its own forward pass and `generate`.

Hooks take the padding out around the stack of layers, and chunk the head, where the probe allows.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import groupby, islice, takewhile
from typing import Any, ClassVar, Self, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import GenerationConfig

from vlmcore.config.compute import Compute
from vlmcore.kernels.attention import Attention, Packed
from vlmcore.kernels.reduction import Reduction
from vlmcore.kernels.sampling import draw
from vlmcore.models.base import AnyPart, Stack
from vlmcore.models.causal import CausalModel, Scored, SeesImages
from vlmcore.models.decoding.sampling import (
    GREEDY,
    Answer,
    NotFiniteError,
    Prompt,
    Sampling,
    are_finite,
    naming,
    uniforms,
)
from vlmcore.models.modules.attention import use_packed_attention, use_stock_attention
from vlmcore.models.modules.unpadding import without_padding
from vlmcore.models.processing.packs import Batch, PaddedRows
from vlmcore.models.processing.stock import StockProcessing, StockVisionProcessing
from vlmcore.models.processing.text import TextProcessing, last_position
from vlmcore.models.route import Kind, Route
from vlmcore.models.source import Source

_KINDS: tuple[Kind, ...] = get_args(Kind)


class _Chooser:
    """Notes whether each step's logits are finite, and draws for `generate`, which is greedy.

    `generate`'s own samples depend on their batch. This is a hook of the network, since some
    models' `generate` drops a logits processor.
    """

    def __init__(self, sampling: Sampling, uniform: Tensor) -> None:
        self._sampling, self._uniform = sampling, uniform
        self.finite: list[Tensor] = []
        self._answers = range(0)

    def __call__(self, _network: Any, _args: Any, output: Any) -> None:
        logits, (temperature, _, top_p, constraint) = output.logits[:, -1], self._sampling
        if constraint:
            self._answers = self._answers or constraint.begin(len(logits))
            logits = constraint.masked(logits, self._answers)
        self.finite.append(are_finite(logits))
        if not (temperature or constraint):
            return
        self._uniform, tokens = self._uniform.to(logits.device), logits.argmax(-1)
        if temperature:
            tokens = draw(logits, self._uniform[:, len(self.finite) - 1], temperature, top_p)
        if constraint:
            constraint.advance(tokens, self._answers)
        output.logits = torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)[:, None]


class StockModel(CausalModel):
    """It calls the model as transformers would, so it needs no code for a family."""

    processing_class: ClassVar[Any] = StockProcessing
    route = Route(general=True, rows="alone", head="whole", generates_alone=True)
    filler: Callable[[Kind], Batch]

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        use_stock_attention(network)
        self._stock_attention = self.language_model.config._attn_implementation
        # The checkpoint's own may sample, or penalise repeats.
        network.generation_config = GenerationConfig()

    @classmethod
    def load(cls, source: Source, dtype: str, merge: bool = True, deferred: bool = False) -> Self:
        model = super().load(source, dtype, merge, deferred)
        processing = cache(partial(cls.read_processing, source))
        model.filler = cache(lambda kind: processing().filler(kind))
        return model

    def attention(self, inputs: dict[str, Any], lengths: list[int]) -> Attention:
        """For a batch's rows, laid end to end."""
        return Packed.of(lengths, causal=True, device=self.device)

    def score(
        self,
        pack: PaddedRows,
        targets: Tensor,
        tokens: Tensor,
        routers: bool = False,
        evenly: bool = False,
    ) -> Scored:
        log_probs, is_top = self._at_targets(pack, targets, tokens, evenly)
        return Scored(log_probs, is_top)

    def reduce(self, pack: PaddedRows, targets: Tensor, reduction: Reduction) -> Tensor:
        return self._at_targets(pack, targets, reduction)[0]

    def _at_targets(
        self, pack: PaddedRows, targets: Tensor, wanted: Any, evenly: bool = False
    ) -> list[Tensor]:
        """What the chunked head gives for `wanted`, which is tokens or a reduction."""
        starts = torch.tensor([0, *pack.lengths]).cumsum(0)
        rows = torch.bucketize(targets, starts, right=True) - 1
        found, order = [], []
        for batch in self._with_fillers(pack.batches):
            slots = torch.full((len(pack.lengths),), -1)
            slots[batch.rows] = torch.arange(len(batch.rows))
            own = (slots[rows] >= 0).nonzero()[:, 0]
            width = batch.inputs["input_ids"].shape[1]
            places = slots[rows[own]] * width + targets[own] - starts[rows[own]] - 1
            places, tokens = self._on_device([places, wanted[own]])
            found.append(self._score(batch, places, tokens, evenly))
            order.append(own)
        back = self._on_device(torch.cat(order).argsort())
        return [torch.cat(column)[back] for column in zip(*found, strict=True)]

    @torch.no_grad()
    def answers(
        self,
        prompts: PaddedRows,
        length: int,
        stop_ids: Sequence[int],
        sampling: Sampling = GREEDY,
        seeds: Sequence[int] = (),
        at_once: int | None = None,
    ) -> list[list[int]]:
        """Its batches are bounded already."""
        seeds = seeds or sampling.seeds(len(prompts.lengths))
        found: dict[int, list[int]] = {}
        if self.route.rows == "packed":
            self.language_model.config._attn_implementation = self._stock_attention
        for batch in prompts.batches:
            width = batch.inputs["input_ids"].shape[1]
            limit = min(length, last_position(self.network.config) + 2 - width)
            settings = GenerationConfig(
                max_new_tokens=limit,
                do_sample=False,
                eos_token_id=list(stop_ids),
                pad_token_id=stop_ids[0],
            )
            choose = _Chooser(sampling, uniforms((seeds[row] for row in batch.rows), limit + 1))
            with self.network.register_forward_hook(choose):
                ids = self.network.generate(**self._inputs(batch), generation_config=settings)
            finite = torch.stack(choose.finite, 1).tolist()
            for row, answer, own in zip(batch.rows, ids[:, width:].tolist(), finite, strict=True):
                found[row] = list(takewhile(lambda token: token not in stop_ids, answer))
                if not all(own[: min(len(found[row]) + 1, limit)]):
                    raise NotFiniteError(row)
        return [found[row] for row in range(len(prompts.lengths))]

    def answer_groups(
        self,
        processing: TextProcessing,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        compute: Compute,
    ) -> list[list[Answer]]:
        """Prompts of like length go together. `generate` has one limit for its batch, and keeps
        all its logits or none."""
        groups = [list[Answer]() for _ in prompts]
        order = sorted(range(len(prompts)), key=lambda n: len(prompts[n].row["prompt_ids"]))
        for limit, alike in groupby(order, lambda index: prompts[index].limit):
            waiting = ((index, seed) for index in alike for seed in prompts[index].seeds)
            while batch := list(islice(waiting, compute.answers_at_once)):
                indexes, seeds = zip(*batch, strict=True)
                with naming(rows := [prompts[index].row for index in indexes]):
                    pack: Any = processing.prompts(rows)
                    answers = self.answers(pack, limit, processing.stop_ids, sampling, seeds)
                for index, ids in zip(indexes, answers, strict=True):
                    groups[index].append(Answer(processing.as_reply(ids, limit)))
        return groups

    def _score(self, batch: Batch, places: Tensor, tokens: Any, evenly: bool) -> tuple[Tensor, ...]:
        """`places` count through the padded batch."""
        chunked: list[tuple[Tensor, ...]] = []

        def at_targets(_module: Any, args: Any) -> tuple[Any, ...]:
            states = args[0].flatten(0, 1)[places]
            return (states, tokens, evenly) if self.route.head == "chunked" else (states[None],)

        def keep(_module: Any, args: Any, output: tuple[Tensor, ...]) -> Tensor:
            chunked.append(output)
            return args[0].new_zeros(1, 1, self.head.out_features)

        with ExitStack() as hooks:
            if self.route.rows == "packed":
                hooks.enter_context(self._packing(batch))
            if self.route.head != "whole":
                hooks.enter_context(self.head.register_forward_pre_hook(at_targets))
            if self.route.head == "chunked":
                hooks.enter_context(self.head.register_forward_hook(keep))
            logits = self.network(**self._inputs(batch), use_cache=False).logits
        if self.route.head == "chunked":
            return chunked[0]
        logits = logits.flatten(0, 1)[places] if self.route.head == "whole" else logits[0]
        if isinstance(tokens, Reduction):
            return (tokens(logits),)
        log_probs = logits.log_softmax(-1, torch.float32).gather(1, tokens[:, None])[:, 0]
        return log_probs, logits.argmax(-1) == tokens

    @contextmanager
    def _packing(self, batch: Batch) -> Iterator[None]:
        """A checkpointed layer runs again after this ends, so packing is left switched on."""
        real, stack = batch.inputs["attention_mask"].bool(), self.language_model
        use_packed_attention(stack.config)
        attention = self.attention(batch.inputs, real.sum(1).tolist())
        with without_padding(stack, real, attention, self.device):
            yield

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        base = self.network.base_model
        if hasattr(base, "rope_deltas"):  # Qwen's models would go by the last batch's
            base.rope_deltas = None
        return self._on_device(batch.inputs)

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._on_device(own) for name, own in value.items()}
        if isinstance(value, list):
            return list(map(self._on_device, value))
        if isinstance(value, Reduction):
            return value.to(self.device)
        if not isinstance(value, Tensor):
            return value
        is_pixels = value.is_floating_point() and value.ndim > 1
        return value.to(self.device, self.dtype if is_pixels else None, non_blocking=True)

    def _needed_kinds(self) -> list[Kind]:
        """Those that every pass must have."""
        return []

    def _with_fillers(self, batches: list[Batch]) -> list[Batch]:
        """Ranks that share weights, or a tower's gradient, must run the same kinds in one order."""
        own, needed = Counter(batch.kind for batch in batches), self._needed_kinds()
        counts = torch.tensor([max(own[kind], kind in needed) for kind in _KINDS])
        if dist.is_initialized() and (self.in_lockstep or needed):
            dist.all_reduce(counts := counts.to(self.device), dist.ReduceOp.MAX)
        wanted = dict(zip(_KINDS, counts.tolist(), strict=True))
        if not any(wanted.values()):
            wanted[next(kind for kind in _KINDS if kind not in self.route.unfit)] = 1
        fillers = [self.filler(k) for k, count in wanted.items() for _ in range(count - own[k])]
        return sorted([*batches, *fillers], key=lambda batch: batch.kind)


_OTHER = re.compile("audio|speech|vqmodel|vq_model")
_PROJECTOR = re.compile(
    "projector|connector|merger|adapter|aligner|resampler|perceiver|qformer|query_tokens"
    "|embed_vision|image_newline|language_projection|image_to_text|visual_projection"
)
_TOWER = re.compile(r"vision|visual|image|(^|[._])vit($|[._])")


class StockVisionModel(SeesImages, StockModel):
    """The same for a model that sees."""

    processing_class: ClassVar[Any] = StockVisionProcessing

    @classmethod
    def part_of(cls, name: str) -> AnyPart:
        """By the names that transformers gives such modules, outside any list of layers."""
        outer = re.split(r"\.\d+(\.|$)", name)[0]
        if _OTHER.search(outer):
            return "other"
        if _PROJECTOR.search(outer):
            return "projector"
        return "vision_tower" if _TOWER.search(outer) else "language_model"

    def stacks(self) -> list[Stack]:
        tower = getattr(self.network.config, "vision_config", None)
        if "vision_tower" not in self.trained_parts() or tower is None:
            return super().stacks()
        return [*super().stacks(), Stack.of(tower, positions_a_token=4)]

    def _needed_kinds(self) -> list[Kind]:
        return ["image"] if self._tunes_vision and torch.is_grad_enabled() else []
