"""A few rows, and what a stock model gives for each alone. Adapters are compared with that."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from vlmcore.data.images import StoredImage
from vlmcore.errors import RowError
from vlmcore.models.causal import CausalModel
from vlmcore.models.modules.attention import use_stock_attention
from vlmcore.models.processing.dummy_rows import dummy_row
from vlmcore.models.processing.text import TextProcessing
from vlmcore.models.route import Kind

_TOLERANCE = 3e-3  # of the logits' spread. Rounding stays below a tenth of that.
_STEPS = 3


@dataclass(frozen=True)
class ProbeRow:
    """A dummy row, as vlmflow and the stock processor each encode it."""

    kind: Kind
    ids: list[int]
    prompt_length: int
    media: list[StoredImage]
    inputs: dict[str, Any]  # the stock processor's

    @classmethod
    def of(cls, processing: TextProcessing, kind: Kind, number: int = 0, **own: int) -> Self:
        turns, media = dummy_row(kind, number, **own)
        tokens, format = processing.encode(turns, media), processing.format
        inputs = processing.stock_inputs(format.chat.render(format.spelled_out(turns)).text, media)
        if inputs["input_ids"][0].tolist() != tokens.ids.tolist():
            raise RowError("its tokens differ from the stock processor's")
        return cls(
            kind, tokens.ids.tolist(), int(tokens.target.argmax()), media, in_float32(inputs)
        )


class StockReference:
    """What the stock network gives for each row alone."""

    def __init__(self, network: Any) -> None:
        use_stock_attention(network)
        self.network = network
        self.samples: list[ProbeRow] = []
        self.expected: list[Tensor] = []  # each sample's log-probabilities: [tokens, vocabulary]

    def add(self, samples: Sequence[ProbeRow]) -> None:
        self.expected += [self.stock(sample.inputs) for sample in samples]
        self.samples += samples

    def stock(self, inputs: dict[str, Any]) -> Tensor:
        [logits] = self.network(**inputs, use_cache=False).logits
        if len(logits) != inputs["input_ids"].shape[1] or not logits.isfinite().all():
            raise ValueError("it does not give one row of finite logits for each token")
        return logits.log_softmax(-1)

    def agree(self, found: Tensor, expected: Tensor) -> bool:
        spread = self.expected[0].std(-1).mean()
        return bool(((found - expected).abs() <= _TOLERANCE * spread).all())

    def looks_ahead(self) -> bool:
        """Whether the end of an answer changes what the model expects at its start."""
        for sample, expected in {s.kind: (s, e) for s, e in self._pairs()}.values():
            ids, start = sample.inputs["input_ids"].clone(), sample.prompt_length + 1
            ids[0, start:] = ids[0, start:].flip(0)
            found = self.stock(sample.inputs | {"input_ids": ids})
            if not self.agree(found[:start], expected[:start]):
                return True
        return False

    def sees(self, other: ProbeRow) -> bool:
        """`other` is the first sample of its kind, with other pixels."""
        expected = next(e for sample, e in self._pairs() if sample.kind == other.kind)
        return not self.agree(self.stock(other.inputs), expected)

    def scores_agree(self, model: CausalModel, processing: TextProcessing) -> bool:
        """At every token of all the samples, in one pack."""
        pack = processing.collate(*self._rows(self.samples, prompts=False))
        starts = np.cumsum([0, *pack.lengths[:-1]])
        targets = torch.from_numpy(np.delete(np.arange(len(pack.input_ids)), starts))
        expected = torch.cat(self.expected)[targets - 1]
        tokens = pack.input_ids[targets] % expected.shape[1]
        found = model.score(pack, targets, tokens).log_probs
        return self.agree(found, expected.gather(1, tokens[:, None])[:, 0])

    def answers_agree(self, model: CausalModel, processing: TextProcessing) -> bool:
        """The logits of each step of a batch's answers, against one forward pass a row."""
        chosen = [s for s in self.samples if s.kind in ("text", "image") and len(s.media) < 2]
        steps: list[Tensor] = []

        def keep(_module: nn.Module, _args: Any, logits: Tensor) -> None:
            steps.append(logits[:, -1] if logits.ndim == 3 else logits)

        never = [self.expected[0].shape[1] - 1]  # at worst, an answer ends early
        with model.head.register_forward_hook(keep):
            prompts = processing.collate(*self._rows(chosen, prompts=True), prompts=True)
            answers = model.answers(prompts, _STEPS, never)
        found = torch.cat(steps)
        for sample, answer in zip(chosen, answers, strict=True):
            ids, start = sample.inputs["input_ids"].clone(), sample.prompt_length
            if not set(answer).isdisjoint(processing.media_ids):
                continue
            ids[0, start : start + len(answer)] = torch.tensor(answer)
            with _kept_output(self.network.get_output_embeddings()) as outputs:
                self.stock(sample.inputs | {"input_ids": ids})
            expected = outputs[-1][0, start - 1 :][: max(1, len(answer))]
            gaps = torch.cdist(expected, found, p=torch.inf).amin(1)
            if (gaps > _TOLERANCE * expected.std()).any():
                return False
        return True

    def _pairs(self) -> Iterator[tuple[ProbeRow, Tensor]]:
        return zip(self.samples, self.expected, strict=True)

    @staticmethod
    def _rows(samples: Sequence[ProbeRow], prompts: bool) -> tuple[list[Any], list[Any]]:
        ids = [sample.ids[: sample.prompt_length if prompts else None] for sample in samples]
        return ids, [sample.media for sample in samples]


@contextmanager
def counted_calls(network: nn.Module) -> Iterator[Counter[str]]:
    """How often each module that has weights of its own is called."""
    calls: Counter[str] = Counter()
    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if next(module.parameters(recurse=False), None) is not None:

                def count(*_: Any, name: str = name) -> None:
                    calls[name] += 1

                hooks.enter_context(module.register_forward_pre_hook(count))
        yield calls


def in_float32(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Llama 4's processor gives its pixels in bfloat16."""
    return {
        name: x.float() if isinstance(x, Tensor) and x.is_floating_point() else x
        for name, x in inputs.items()
    }


@contextmanager
def _kept_output(module: nn.Module) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []
    with module.register_forward_hook(lambda _module, _args, output: outputs.append(output)):
        yield outputs
