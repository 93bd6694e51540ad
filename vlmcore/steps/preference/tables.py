"""What `sample`, `reference` and `evaluate` store for each row."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from vlmcore.config.server import Server
from vlmcore.data.examples import Example, Examples
from vlmcore.errors import RowError
from vlmcore.models.causal import CausalModel
from vlmcore.models.processing.packs import Pack, ReplyPack
from vlmcore.models.processing.text import TextProcessing
from vlmcore.precompute.computation import PackComputation
from vlmcore.steps.encoding import IDS, TEXTS, answer_ids
from vlmcore.steps.preference.rows import NUMBERS
from vlmcore.steps.sampler import Generating, SampledAnswer, Sampler
from vlmcore.steps.server import ServerAnswers
from vlmcore.store.tables import Value


class Samples(Generating):
    """Answers as text, and as tokens."""

    name = "dpo_samples"
    version = 1
    schema = pa.schema([("answers", TEXTS), ("answer_ids", pa.list_(IDS))])

    def __init__(self, sampler: Sampler, answers: int) -> None:
        super().__init__(sampler)
        self.depth = answers

    def tokens(self, example: Example) -> int:
        return (example["prompt_length"] + self.sampler.max_new_tokens) * self.depth

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return [64 + 9 * self.sampler.max_new_tokens * self.depth] * len(examples)

    def collate(self, rows: list[Example]) -> Pack:
        return self.sampler.processing.prompts(rows, self.depth)

    def compute_pack(self, model: CausalModel, rows: list[Example], prompts: Any) -> list[Value]:
        return [
            {"answers": [answer.text for answer in own], "answer_ids": list(map(self.ids, own))}
            for own in self.sampler.draw(model, rows, prompts, self.depth)
        ]

    def ids(self, answer: SampledAnswer) -> list[int]:
        return answer.ids


class ServerSamples(ServerAnswers):
    """The same from a server, whose text is put into the model's own tokens."""

    name = "dpo_server_samples"
    version = 1
    schema = Samples.schema

    def __init__(
        self, server: Server, sampler: Sampler, answers: int, session: str | None, tokens: str
    ) -> None:
        drawn = sampler.max_new_tokens, sampler.temperature, sampler.seed
        super().__init__(server, "dpo.server", *drawn, session)
        self.depth, self._processing, self._tokens = answers, sampler.processing, tokens

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"model.processing": self._tokens}

    def ask(self, asking: Any, row: Example) -> Value | RowError:
        found = []
        for number in range(self.depth):
            if isinstance(
                own := super().ask(asking, row | {"key": f"{row['key']} {number}"}), RowError
            ):
                return own
            found.append(own)
        ids = [answer_ids(self._processing, own["answer"], own["cut"]) for own in found]
        return {"answers": [own["answer"] for own in found], "answer_ids": ids}


class Reference(PackComputation):
    """Each answer's summed log-probability."""

    name = "dpo_reference"
    version = 1
    schema = pa.schema([("log_probs", NUMBERS)])

    def __init__(self, processing: TextProcessing) -> None:
        self.processing = processing

    def collate(self, rows: list[Example]) -> ReplyPack:
        return self.processing.replies(rows, targets=False)

    def compute_pack(self, model: CausalModel, rows: list[Example], replies: Any) -> list[Value]:
        found = zip(model.reply_log_probs(replies).tolist(), rows, strict=True)
        return [{"log_probs": of_answers(*pair)} for pair in found]


class ScoredAnswers(Generating):
    """A model's own answer to a held-out row, and how likely it finds the row's answers."""

    name = "dpo_trials"
    version = 1
    schema = pa.schema([("answer", pa.string()), ("cut", pa.bool_()), ("log_probs", NUMBERS)])

    @property
    def answer_limit(self) -> int | None:
        return None if self.sampler.temperature else self.sampler.max_new_tokens

    def tokens(self, example: Example) -> int:
        return example["tokens"] + self.sampler.max_new_tokens

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return [100 + 5 * self.sampler.max_new_tokens] * len(examples)

    def collate(self, rows: list[Example]) -> ReplyPack:
        return self.sampler.processing.replies(rows, targets=False)

    def compute_pack(self, model: CausalModel, rows: list[Example], replies: Any) -> list[Value]:
        found, answers = self.sampler.score_and_answer(model, rows, replies)
        return [
            {"answer": answer.text, "cut": answer.is_cut, "log_probs": of_answers(own, row)}
            for row, own, answer in zip(rows, found.tolist(), answers, strict=True)
        ]


def of_answers(found: list[float], row: Example) -> list[float]:
    return found[1 : 1 + len(row["answer_ids"])]
