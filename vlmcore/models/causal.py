"""The one interface through which a recipe uses a causal model.

`staged.py` and `stock.py` each carry it out, and the probe chooses between them.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from vlmcore.config.compute import Compute
from vlmcore.errors import InputError, describe
from vlmcore.kernels.logprobs import segment_sums
from vlmcore.kernels.reduction import Reduction
from vlmcore.models.base import Model
from vlmcore.models.decoding.sampling import GREEDY, Answer, Prompt, Sampling
from vlmcore.models.modules.head import ChunkedHead, finish_of
from vlmcore.models.processing.packs import ReplyPack
from vlmcore.models.processing.text import TextProcessing
from vlmcore.models.source import Source


class Scored(NamedTuple):
    """What a model makes of some tokens."""

    log_probs: Tensor  # [targets], in float32
    is_top: Tensor  # [targets], whether each is the likeliest token
    router_logits: Sequence[Tensor] | None = None


class CausalModel(Model):
    """It scores given tokens, and writes answers. Its `processing` builds the packs."""

    auto_class = AutoModelForCausalLM
    processing_class: ClassVar[Any]
    gives_router_logits: ClassVar[bool] = False

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        if self.route.head == "chunked":
            head = network.get_output_embeddings()
            assert type(head) is nn.Linear, "its output layer is not a plain linear one"
            path = next(name for name, module in network.named_modules() if module is head)
            network.set_submodule(path, ChunkedHead(head, finish_of(network.config)))

    @classmethod
    def read_processing(cls, source: Source) -> Any:
        config, processor = cls.read_config(source), cls.read_processor(source)
        for token in source.added_tokens:
            tokenizer = getattr(processor, "tokenizer", processor)
            tokenizer.add_tokens([token.text], special_tokens=token.special)
        return cls.processing_class(processor, config, source, cls.route)

    @classmethod
    def read_processor(cls, source: Source) -> Any:
        return cls.read_tokenizer(source)

    @classmethod
    def write_processor(cls, source: Source, folder: Path) -> None:
        """With the template and the tokens that the model was trained with."""
        super().write_processor(source, folder)
        processing: TextProcessing = cls.read_processing(source)
        tokenizer, template = processing.tokenizer, processing.format.chat.template
        if source.added_tokens or tokenizer.chat_template != template:
            tokenizer.chat_template = template  # alone, or another would serve rows with tools
            tokenizer.save_pretrained(folder)

    @classmethod
    def generation_config(cls, source: Source, max_new_tokens: int) -> dict[str, Any]:
        """Nothing of the checkpoint's own is kept, since no score obeys it."""
        processing: TextProcessing = cls.read_processing(source)
        return {
            "do_sample": False,
            "max_new_tokens": max_new_tokens,
            "bos_token_id": processing.tokenizer.bos_token_id,
            "eos_token_id": processing.stop_ids,
            "pad_token_id": processing.padding_id,
        }

    @property
    def language_model(self) -> Any:
        """The stack of layers, without the head."""
        stack = self.network.get_decoder()
        while hasattr(stack, "get_decoder") and (inner := stack.get_decoder()) is not stack:
            stack = inner
        return stack

    @property
    def head(self) -> ChunkedHead:
        return self.network.get_output_embeddings()

    def embedded(self, pack: Any) -> Any:
        """For a pack that is used twice: with its images encoded, on a route that can keep them."""
        return pack

    def score(
        self,
        pack: Any,
        targets: Tensor,
        tokens: Tensor,
        routers: bool = False,
        evenly: bool = False,
    ) -> Scored:
        """How likely `tokens` are at the indexes `targets` of the pack, none a row's first.

        `evenly` promises that the loss weighs them all alike, which spares a trained head a pass.
        """
        raise NotImplementedError

    def reduce(self, pack: Any, targets: Tensor, reduction: Reduction) -> Tensor:
        """[targets, figures], from the logits that predict the tokens at those indexes."""
        raise NotImplementedError

    def reply_log_probs(self, replies: ReplyPack) -> Tensor:
        """[rows, replies], each summed over its tokens."""
        counts = replies.counts.to(self.device, non_blocking=True)
        return segment_sums(self._score_replies(replies), counts.flatten()).view_as(counts)

    def reduce_replies(self, replies: ReplyPack, reduction: Reduction) -> Tensor:
        """[reply tokens, figures], from the logits that predict each."""
        return self.reduce(replies.pack, replies.before + 1, reduction)

    def answers(
        self,
        prompts: Any,
        length: int,
        stop_ids: Sequence[int],
        sampling: Sampling = GREEDY,
        seeds: Sequence[int] = (),
        at_once: int | None = None,
    ) -> list[list[int]]:
        """Answers of `length` tokens at most, without their stop tokens.

        There is one for each of `seeds`, or else for each prompt. `at_once` bounds the cache.
        """
        raise NotImplementedError

    def answer_groups(
        self,
        processing: TextProcessing,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        compute: Compute,
    ) -> list[list[Answer]]:
        """For any number of prompts, with each token's scores where the route keeps them."""
        raise NotImplementedError

    def _score_replies(self, replies: ReplyPack) -> Tensor:
        return self.score(replies.pack, replies.before + 1, replies.tokens).log_probs


class SeesImages(CausalModel):
    """A causal model that comes with a processor."""

    auto_class = AutoModelForImageTextToText
    _tunes_vision = False

    @classmethod
    def read_processor(cls, source: Source) -> Any:
        try:
            processor = AutoProcessor.from_pretrained(
                source.processor_folder, trust_remote_code=source.trust_remote_code
            )
        except Exception as error:
            raise InputError(
                f"the processor in {source.processor_folder}: {describe(error)}"
            ) from error
        if not hasattr(processor, "image_processor"):
            raise InputError(f"{source.processor_folder} has no preprocessor_config.json")
        return processor

    @classmethod
    def write_processor(cls, source: Source, folder: Path) -> None:
        cls.read_processing(source).save(folder)

    def start_training(self, dropout: bool) -> None:
        super().start_training(dropout)
        self._tunes_vision = self.trained_parts() != {"language_model"}
