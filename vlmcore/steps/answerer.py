"""How a model answers a prompt, for `generate`, `predict` and `evaluate` alike."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, ClassVar, Self

import pyarrow as pa

from vlmcore.config.evaluation import Decoding
from vlmcore.data.examples import Example, Examples
from vlmcore.data.images import StoredImage, identities
from vlmcore.data.prepare import Place
from vlmcore.data.rows import Row, Turn
from vlmcore.errors import InputError, RowError
from vlmcore.hashing import digest
from vlmcore.models.causal import CausalModel
from vlmcore.models.decoding.constraints import Constraint, made_valid
from vlmcore.models.decoding.sampling import GREEDY, Sampling
from vlmcore.models.features import Features
from vlmcore.models.processing.packs import Pack
from vlmcore.models.processing.text import last_position
from vlmcore.precompute.computation import Generation
from vlmcore.steps.encoding import VisionEncoder
from vlmcore.store.tables import Value


@dataclass(frozen=True)
class Answerer(Generation):
    """A model's greedy answers. It also encodes their prompts, in `prepare`, so it must pickle.

    Without `max_new_tokens`, an answer that fills its room is written again in the next of `rooms`.
    So only long answers pay for a long limit, in memory and in smaller batches.
    """

    name = "answers"
    version = 1
    schema: ClassVar[pa.Schema] = pa.schema([("answer", pa.string()), ("cut", pa.bool_())])  # type: ignore[misc]
    rooms: ClassVar[Sequence[int]] = (128, 1024, 4096)

    decoding: Decoding
    sampling: Sampling = field(default=GREEDY, kw_only=True)  # for `generate`, which stores nothing
    stage: int = field(default=0, kw_only=True)  # which of `rooms` answers have
    json_schema: str | None = field(default=None, kw_only=True)

    def under(self, json_schema: str | None) -> Self:
        """With each answer valid under that schema."""
        if json_schema:
            raise InputError("no schema can be enforced on a masked model's answers, or Monet's")
        return self

    @property
    def takes_images(self) -> bool:
        return False

    @property
    def takes_videos(self) -> bool:
        return False

    @property
    def has_box_units(self) -> bool:
        """Whether its boxes count in units of the model's own."""
        return False

    @property
    def settings(self) -> dict[str, Any]:
        own = {"schema": digest(self.json_schema)} if self.json_schema else {}
        return {"max_new_tokens": self.decoding.max_new_tokens or list(self.rooms), **own}

    @property
    def length(self) -> int:
        return self.decoding.max_new_tokens or self.rooms[self.stage]

    @abstractmethod
    def room(self, prompt_length: int) -> int:
        """`length`, or as much of it as the model has left after such a prompt."""

    @property
    @abstractmethod
    def description(self) -> dict[str, Any]:
        """Everything besides the row that affects `prompt`."""

    @abstractmethod
    def prompt(self, row: Row, place: Place) -> Example:
        """What `asking` gives. If the row ends on an answer, that is the reference."""

    @abstractmethod
    def preview(self, ids: Sequence[int]) -> str: ...

    def plain(self, answer: str) -> str:
        """An answer without the marks that only show how the model came to it."""
        return answer

    def tokens(self, example: Example) -> int:
        return example["tokens"] + self.room(example["tokens"])

    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]:
        values = super().compute(model, examples, pack_tokens)
        if self.decoding.max_new_tokens or self.stage + 1 == len(self.rooms):
            return values
        roomier = replace(self, stage=self.stage + 1)
        again = [
            index
            for index, (row, value) in enumerate(zip(examples, values, strict=True))
            if value["cut"] and roomier.tokens(row) > self.tokens(row)
        ]
        longer = roomier.compute(model, [examples[index] for index in again], pack_tokens)
        for index, value in zip(again, longer, strict=True):
            values[index] = value
        return values

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return [64 + 4 * self.decoding.length] * len(examples)


def before_the_answer(turns: Sequence[Turn]) -> Sequence[Turn]:
    return turns[:-1] if turns[-1].role == "assistant" else turns


def asking(turns: Sequence[Turn], ids: list[int], images: list[StoredImage]) -> Example:
    """A row's columns that depend on the model."""
    return {
        "key": digest([ids, identities(images)]),
        "tokens": len(ids),
        "prompt_ids": ids,
        "images": images,
        "answer": turns[-1].text if turns[-1].role == "assistant" else "",
    }


@dataclass(frozen=True)
class VisionAnswerer(Answerer):
    """A causal model's, with or without images."""

    encoder: VisionEncoder

    @property
    def takes_images(self) -> bool:
        return self.encoder.processing.takes_images

    @property
    def takes_videos(self) -> bool:
        return self.encoder.processing.takes_videos

    @property
    def has_box_units(self) -> bool:
        return self.encoder.processing.box_convention is not None

    @property
    def answer_limit(self) -> int | None:
        return self.decoding.max_new_tokens

    @property
    def description(self) -> dict[str, Any]:
        return self.encoder.described("answers", version=1)

    def prompt(self, row: Row, place: Place) -> Example:
        encoder = self.encoder
        images = self.resized(encoder.reader.read_all(row, place))
        turns = encoder.turns_to_encode(row, images)
        tokens = encoder.processing.encode(before_the_answer(turns), images, generation_prompt=True)
        if len(tokens) >= encoder.max_length:
            raise RowError(
                f"its prompt has {len(tokens)} tokens, so no part of an answer fits in "
                f"{encoder.max_length} (data.max_length, or the model's limit)"
            )
        return asking(turns, tokens.ids.tolist(), images)

    def preview(self, ids: Sequence[int]) -> str:
        return "".join(text for text, _ in self.encoder.processing.preview(ids, [False] * len(ids)))

    def room(self, prompt_length: int) -> int:
        room = self._with_positions(prompt_length)
        if self.decoding.max_new_tokens:
            return room
        # Rotary positions go on past the context, where a model soon stops making sense.
        return min(room, max(self.encoder.processing.length_limit - prompt_length, self.rooms[0]))

    def _with_positions(self, prompt_length: int) -> int:
        return min(self.length, last_position(self.encoder.processing.config) + 1 - prompt_length)

    def cut(self, examples: Sequence[Example], pack_tokens: int) -> list[list[int]]:
        """A pack ends where its longest prompt runs out of positions, so no other row joins one."""
        rooms = [self._with_positions(row["tokens"]) for row in examples]
        packs = super().cut(examples, pack_tokens)
        return [list(alike) for pack in packs for _, alike in groupby(pack, rooms.__getitem__)]

    def collate(self, rows: list[Example]) -> Pack:
        return self.encoder.processing.prompts(rows)

    def compute_pack(self, model: CausalModel, rows: list[Example], pack: Pack) -> list[Value]:
        rooms = [self.room(row["tokens"]) for row in rows]
        # One token more shows whether an answer that fills its room ends there.
        answers = self.answers(model, pack, max(rooms) + 1)
        values: list[Value] = [
            {"answer": self.text(ids[:room]), "cut": len(ids) > room}
            for ids, room in zip(answers, rooms, strict=True)
        ]
        for value in values if self.json_schema else ():
            value["answer"] = made_valid(str(self.json_schema), value["answer"], value["cut"])
        return values

    def under(self, json_schema: str | None) -> Self:
        return replace(self, json_schema=json_schema)

    def reading(self, features: Features) -> Self:
        processing = self.encoder.processing.reading(features)
        return replace(self, encoder=replace(self.encoder, processing=processing))

    def resized(self, images: list[StoredImage]) -> list[StoredImage]:
        """At the sizes that the model was trained on."""
        return images

    def answers(self, model: Any, pack: Any, length: int) -> list[list[int]]:
        processing, sampling = self.encoder.processing, self.sampling
        if self.json_schema:
            own = self.json_schema, processing.tokenizer, processing.stop_ids
            sampling = sampling._replace(constraint=Constraint(*own))
        return model.answers(pack, length, processing.stop_ids, sampling)

    def text(self, answer: Sequence[int]) -> str:
        return self.encoder.processing.decode(answer)
