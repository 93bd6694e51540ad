"""A row as a masked model reads it: prompt, completion and one end token."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import pyarrow as pa

from vlmcore.config.data import Data
from vlmcore.data.chat import Chat, Rendered
from vlmcore.data.examples import Example
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row
from vlmcore.errors import InputError, RowError
from vlmcore.hashing import seed_from
from vlmcore.kernels.masks import published_base
from vlmcore.models.families.registry import family_of
from vlmcore.models.masked import MaskedModel
from vlmcore.models.source import Source

SEQUENCE_COLUMNS = [
    ("input_ids", pa.list_(pa.int32())),  # `tokens` is longer where `pad_to` repeats the last
    ("start", pa.int32()),
    ("completion_length", pa.int32()),
    ("base", pa.uint64()),
    ("prng", pa.string()),
]


@dataclass(frozen=True)
class MaskedEncoder:
    """A masked model's tokens for a row, and the seed of its masks."""

    takes_images: ClassVar[bool] = False
    takes_videos: ClassVar[bool] = False
    needs_answer: ClassVar[bool] = True
    needs_question: ClassVar[bool] = True
    chat: Chat
    processing: str
    mask_id: int
    end_id: int
    max_length: int
    model_limit: int | None
    pad_to: int | None = None
    prng: str = "splitmix"
    mask_seed: int = 0
    draws: int = 8

    @classmethod
    def of(
        cls, source: Source, recipe: str, mask_id: int | None, max_length: int, **masks: Any
    ) -> Self:
        """`masks` are any of the fields that have defaults."""
        family = family_of(source)
        if not issubclass(family, MaskedModel):
            raise InputError(f"{recipe} needs a masked language model, not a {source.model_type}")
        model, tokenizer = family.read_config(source), family.read_tokenizer(source)
        mask_id = _first(mask_id, getattr(model, "mask_token_id", None), tokenizer.mask_token_id)
        end_id = _first(tokenizer.eos_token_id, tokenizer.sep_token_id)
        if mask_id is None or mask_id >= model.get_text_config().vocab_size:
            raise InputError(f"set {recipe}.mask_token_id to a token of {source.folder}")
        if end_id is None:
            raise InputError(f"the tokenizer in {source.folder} has no eos_token or sep_token")
        limit, pad_to = family.length_limit(model), masks.get("pad_to")
        if limit and (pad_to or 0) > limit:
            raise InputError(f"elbo_kto.pad_to is past the model's limit of {limit} tokens")
        chat = Chat(tokenizer, family.template_of(source, tokenizer), more_control_ids=[mask_id])
        chat.require_shown(source.chat.get("system_prompt"))
        max_length = min(filter(None, (max_length, limit, pad_to)))
        return cls(chat, source.processing, mask_id, end_id, max_length, limit, **masks)

    @property
    def description(self) -> dict[str, Any]:
        settings = {name: value for name, value in vars(self).items() if name != "chat"}
        return {"recipe": "elbo_kto", "version": 1, **settings}

    def reading(self, data: Data) -> Self:
        return replace(self, chat=self.chat.keeping(data.keep_tokens)) if data.keep_tokens else self

    def preview(self, example: Example) -> list[tuple[str, bool]]:
        ids, start = example["input_ids"], example["start"]
        end = start + example["completion_length"]
        runs = [(ids[:start], False), (ids[start:end], True), (ids[end:], False)]
        return [(self.chat.tokenizer.decode(run), is_target) for run, is_target in runs]

    def prompt(self, row: Row) -> Rendered:
        """All that precedes the row's completion, which is checked."""
        *context, last = row.turns
        if last.role != "assistant":
            raise RowError(f"it ends on a {last.role} turn, so it has no completion")
        if not last.is_plain or not last.is_learned or row.objects:
            raise RowError(
                "its completion must be text that is all learned, without reasoning, tool calls "
                "or boxes. data.ignore_keys leaves such keys out."
            )
        if not last.text.strip():
            raise RowError("its completion is empty")
        prompt = self.chat.render(context, generation_prompt=True)
        row.notes.update(self.chat.remarks(row.turns))
        return prompt

    def sequence(self, row: Row, prompt: Rendered, place: Place) -> Example:
        prompt_ids = self.chat.tokenize(prompt).ids
        completion = self.chat.literal_ids(row.turns[-1].text)
        room = self.max_length - len(prompt_ids) - 1
        if not completion:
            raise RowError("its completion has no tokens")
        if room < 1:
            raise RowError(
                f"its prompt of {len(prompt_ids)} tokens leaves no room for the completion in "
                f"{self.max_length} (data.max_length, or the model's limit)"
            )
        if self.prng == "splitmix":
            base = seed_from([[turn.role, turn.text] for turn in row.turns], self.mask_seed)
        else:
            base = published_base(place.row - 1)
        input_ids = [*prompt_ids, *completion[:room], self.end_id]
        return {
            "input_ids": input_ids,
            "tokens": self.pad_to or len(input_ids),
            "cut": len(completion) > room,
            "start": len(prompt_ids),
            "completion_length": min(len(completion), room),
            "base": base,
            "prng": self.prng,
        }


def _first(*candidates: int | None) -> int | None:
    return next((candidate for candidate in candidates if candidate is not None), None)
