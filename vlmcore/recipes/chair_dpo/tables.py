"""What `sample`, `score`, `reference` and `evaluate` store for each row."""

from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from vlmcore.data.examples import Example, Examples
from vlmcore.models.processing.packs import ReplyPack
from vlmcore.precompute.computation import Computation
from vlmcore.recipes.chair_dpo.vocabulary import Vocabulary
from vlmcore.steps.encoding import TEXTS, answer_ids
from vlmcore.steps.preference.rows import NUMBERS
from vlmcore.steps.preference.tables import Reference, Samples, of_answers
from vlmcore.steps.sampler import Generating, SampledAnswer, Sampler
from vlmcore.store.tables import Value


class ChairSamples(Samples):
    """Sampled answers, whose tokens are those of their text."""

    name = "chair_samples"

    def ids(self, answer: SampledAnswer) -> list[int]:
        """Those that a file with its text would give, as in the published runs."""
        return answer_ids(self.sampler.processing, answer.text)


class ChairReference(Reference):
    """The same values as `dpo`'s, in a table of this recipe's own."""

    name = "chair_reference"


class Mentions(Computation):
    """The classes that each answer names. No model is needed, and no weight or object counts."""

    name = "chair_mentions"
    version = 1
    schema = pa.schema([("mentions", pa.list_(TEXTS))])

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    @property
    def settings(self) -> dict[str, Any]:
        return {"chair_dpo.vocabulary": self.vocabulary.fingerprint}

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return [300] * len(examples)

    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]:
        mentions = self.vocabulary.mentions
        return [
            {"mentions": [[found.name for found in mentions(text)] for text in example["answers"]]}
            for example in examples
        ]


class ChairAnswers(Generating):
    """A model's own answer to a held-out row, and how likely it finds the row's replies."""

    name = "chair_trials"
    version = 1
    schema = pa.schema(
        [("answer", pa.string()), ("target_log_prob", pa.float64()), ("log_probs", NUMBERS)]
    )

    def value_bytes(self, examples: Examples) -> Iterable[int]:
        return [100 + 5 * self.sampler.max_new_tokens] * len(examples)

    def collate(self, rows: list[Example]) -> ReplyPack:
        return self.sampler.processing.replies(rows, targets=True)

    def compute_pack(self, model: Any, rows: list[Example], replies: ReplyPack) -> list[Value]:
        return trial_values(model, self.sampler, rows, replies)


def trial_values(
    model: Any, sampler: Sampler, rows: Sequence[Example], replies: ReplyPack
) -> list[Value]:
    """A filler's one row is left out."""
    found, answers = sampler.score_and_answer(model, rows, replies)
    return [
        {"answer": said.text, "target_log_prob": own[0], "log_probs": of_answers(own, row)}
        for row, own, said in zip(rows, found.tolist(), answers, strict=False)
    ]
