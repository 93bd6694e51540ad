"""Held-out answers: with the latent block free, with another row's latents, forced and banned."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from torch import Tensor

from vlmcore.data.examples import Example, Examples
from vlmcore.data.latent_tags import without_tags
from vlmcore.data.packing import pack, packs_ahead
from vlmcore.evaluation.answers import AnswerEvaluator
from vlmcore.evaluation.evaluator import BEFORE
from vlmcore.evaluation.intervals import Ratio
from vlmcore.evaluation.scores import Marks, Scores
from vlmcore.evaluation.verdict import with_interval
from vlmcore.hashing import digest
from vlmcore.kernels.latent_visibility import Role
from vlmcore.models.processing.packs import ROWS_AT_ONCE, Inputs, PackedRows
from vlmcore.models.staged import StagedVisionModel
from vlmcore.precompute.computation import Computation
from vlmcore.precompute.job import TableJob
from vlmcore.recipes.monet.generation import LatentDecoder, as_text, uses_latents
from vlmcore.recipes.monet.rollout import Rollout
from vlmcore.recipes.monet.structure import Structure
from vlmcore.recipes.monet.views import TokenLayout, View
from vlmcore.steps.finishing import Finishing
from vlmcore.store.tables import Value

TABLE = "answers"  # the trained model's
VARIANTS = ("swapped", "forced", "banned")


def with_donors(rows: Examples) -> Examples:
    """Each row with the `donor` of its swapped latents: the next by hash that has a block.

    A value then depends on both rows, and so does its key. In this order a row's donor is nearly
    always in its own shard.
    """
    rows = rows.in_canonical_order()
    keys = rows.column("identity").tolist()
    ring = sorted({key for key, count in zip(keys, rows.column("helpers"), strict=True) if count})
    donors = [ring[bisect_right(ring, key) % len(ring)] if ring else key for key in keys]
    donors = [None if donor == key else donor for key, donor in zip(keys, donors, strict=True)]
    table = rows.table.take(rows.positions).drop_columns("key")
    table = table.append_column("key", pa.array(map(digest, zip(keys, donors, strict=True))))
    return Examples.of(table.append_column("donor", pa.array(donors, pa.string())))


@dataclass(frozen=True)
class Answers(Computation):
    """Each row's own answer and, with `held_out`, the `VARIANTS` of it.

    A donor's latents are those that the model rolls out along the donor's own answer. A block is
    forced after as many tokens as the row's reference has before its first.
    """

    name = "monet_answers"
    version = 2
    schema: ClassVar[pa.Schema] = pa.schema(  # type: ignore[misc]
        [
            *((name, pa.string()) for name in ("answer", *VARIANTS)),
            *(("cut", pa.bool_()), ("uses_latents", pa.bool_())),
            ("start_probabilities", pa.list_(pa.float64())),  # where the reference opens a block
        ]
    )

    view: View
    fingerprint: str  # of the view's processor
    max_new_tokens: int
    held_out: Examples | None  # where donors are found

    @property
    def settings(self) -> dict[str, Any]:
        own = {"monet.processing": self.fingerprint, "monet.max_new_tokens": self.max_new_tokens}
        return self.view.settings | own | {"variants": self.held_out is not None}

    @property
    def answer_limit(self) -> int:
        return self.max_new_tokens

    def compute(self, model: Any, examples: Sequence[Example], pack_tokens: int) -> list[Value]:
        rows = [*examples, *self._absent_donors(examples)]
        latents: dict[str, Tensor] = {}
        starts: dict[str, list[float]] = {}
        packs = []
        cut = pack(list(map(self.tokens, rows)), pack_tokens)
        for indexes, (vision, structure) in packs_ahead(rows, cut, self.view.pack):
            inputs = model.embed(vision)  # once, for the donors' latents and for every answer
            rollout, identities = (
                Rollout(model, inputs, structure),
                [rows[i]["identity"] for i in indexes],
            )
            counts = structure.counts(structure.where(Role.LATENT))
            latents |= zip(identities, rollout.latents.split(counts), strict=True)
            starts |= zip(
                identities,
                _start_probabilities(model, vision, inputs, structure, rollout),
                strict=True,
            )
            packs.append((indexes, inputs, structure))
        values: dict[str, Value] = {}
        for indexes, inputs, structure in packs:
            asked = {row: examples[i] for row, i in enumerate(indexes) if i < len(examples)}
            values |= self._answer(model, inputs, structure, asked, latents)
        return [values[e["key"]] | {"start_probabilities": starts[e["identity"]]} for e in examples]

    def _absent_donors(self, examples: Sequence[Example]) -> list[Example]:
        if self.held_out is None:
            return []
        absent = {example["donor"] for example in examples} - {e["identity"] for e in examples}
        return list(self.held_out.with_keys(sorted(absent - {None})))

    def _answer(
        self,
        model: StagedVisionModel,
        inputs: Inputs,
        structure: Structure,
        asked: dict[int, Example],
        latents: dict[str, Tensor],
    ) -> dict[str, Value]:
        processing = self.view.processing
        layouts = {row: self.view.layout(example) for row, example in asked.items()}

        def answers(rows: Collection[int], **change: Any) -> dict[int, list[int]]:
            if not rows:
                return {}
            indexes, prompts = structure.prefixes({row: layouts[row].prompt_length for row in rows})
            chosen = inputs.select(indexes.to(model.device, non_blocking=True))
            decoder = LatentDecoder(model, self.view, self.max_new_tokens, **change)
            found = decoder.generate(decoder.roll_out(chosen, prompts), slots=ROWS_AT_ONCE)
            return dict(zip(rows, found, strict=True))

        own = answers(asked)
        found = {"answer": own}
        if self.held_out is not None:
            # Decoding is greedy, so an answer that a change does not touch is as it was.
            opening = [row for row in asked if uses_latents(processing, own[row])]
            given = {row: latents[asked[row]["donor"]] for row in opening if asked[row]["donor"]}
            due = {row: _tokens_before_a_block(layout) for row, layout in layouts.items()}
            late = {
                row: count
                for row, count in due.items()
                if count is not None and not uses_latents(processing, own[row][: count + 1])
            }
            swapped = own | answers(given, swapped=[*given.values()])
            found["swapped"] = {row: swapped[row] for row in asked if asked[row]["donor"]}
            found["forced"] = own | answers(late, opens_after=[*late.values()])
            found["banned"] = own | answers(opening, may_open=False)
        return {
            example["key"]: dict.fromkeys(VARIANTS)
            | {name: as_text(processing, ids[row]) for name, ids in found.items() if row in ids}
            | {"cut": len(own[row]) == self.max_new_tokens}
            | {"uses_latents": uses_latents(processing, own[row])}
            for row, example in asked.items()
        }


class LatentFinishing(Finishing):
    """Cut answers are written again with their variants, which no other command's table has."""

    @property
    def _own(self) -> Answers:
        assert isinstance(self.job.computation, Answers)
        return self.job.computation

    def share(self) -> None:
        pass

    def _job(self, limit: int | None, rows: Iterable[Example]) -> TableJob:
        assert limit
        cut = self.job.examples.with_keys([*map(self._key, rows)])
        return self._job_of(replace(self._own, max_new_tokens=limit), cut)

    def _prompt(self, row: Example) -> list[int]:
        layout = self._own.view.layout(row)
        return layout.ids[: layout.prompt_length].tolist()

    def _key(self, row: Example) -> str:
        return row["key"]


def _tokens_before_a_block(layout: TokenLayout) -> int | None:
    places = np.flatnonzero(layout.roles[layout.prompt_length :] == Role.LATENT_START)
    return int(places[0]) if len(places) else None


def _start_probabilities(
    model: StagedVisionModel,
    vision: PackedRows,
    inputs: Inputs,
    structure: Structure,
    rollout: Rollout,
) -> list[list[float]]:
    """For each row, that of `<abs_vis_token>` at each place where the row has one."""
    starts = structure.where(Role.LATENT_START)
    pads, before, tokens = (
        x.to(model.device)
        for x in (structure.where(Role.LATENT), starts - 1, vision.input_ids[starts])
    )
    inputs = replace(inputs, embeds=inputs.embeds.index_copy(0, pads, rollout.latents))
    log_probs, _ = model.head(model.decode(inputs, structure.attention(model)).last[before], tokens)
    return [own.tolist() for own in log_probs.exp().split(structure.counts(starts))]


class MonetEvaluator(AnswerEvaluator):
    """The metric of the answers, and what changing their latents does to it."""

    def plain(self, answer: str) -> str:
        return without_tags(answer)

    def mark(self, rows: Examples, values: Sequence[Value]) -> Marks:
        marks = super().mark(rows, values)
        metrics = {"latent_share": fmean(value["uses_latents"] for value in values)}
        if starts := [p for value in values for p in value["start_probabilities"]]:
            metrics["start_probability"] = fmean(starts)
        variants = {}
        for name in VARIANTS:
            if has_one := [n for n, value in enumerate(values) if value[name] is not None]:
                texts = [value["answer" if value[name] is None else name] for value in values]
                variants[name] = Ratio.mean([score or 0 for score in self.scores(rows, texts)])
                metrics[f"{self.name}_{name}"] = fmean(variants[name].parts[has_one])
        if swapped := [value for value in values if value["swapped"] is not None]:
            metrics["changed_by_swap"] = fmean(v["swapped"] != v["answer"] for v in swapped)
        return replace(marks, metrics=marks.metrics | metrics, variants=variants)

    def faults(self, after: Marks) -> list[str]:
        found = after.metrics
        if found["latent_share"] or "start_probability" not in found:
            return []
        return [
            "No answer opened a latent block. Where one should, the start token's probability is "
            f"{found['start_probability']:.1g}. Raise monet.stage3.learning_rate or its epochs."
        ]

    def source_of_gain(self, scores: Scores) -> str:
        swap = next((x for x in scores.get("variants", ()) if x["model"] == "swapped"), None)
        if not scores["models"][-1]["metrics"]["latent_share"]:
            return "None of it comes through latents, since no answer has any."
        if not swap:
            return "No row has another's latents to try, so it is not shown to come through them."
        swapped = f"with another row's, the score changes by {with_interval(swap)}."
        if swap["outcome"] != "worse":
            return f"It is not shown to come through the latents: {swapped}"
        share = min(1, -swap["score"] / scores["differences"][-1]["score"])
        return f"About {share:.0%} of it comes through the latents: {swapped}"

    def sample(
        self, row: Example, values: Mapping[str, Value], scores: Mapping[str, float]
    ) -> dict[str, Any]:
        own = values[TABLE]
        sample = {"question": row["question"], "reference": row["answer"], "answer": own["answer"]}
        sample |= {"answer_is_right": scores[TABLE] == 1, "uses_latents": own["uses_latents"]}
        for name in VARIANTS:
            sample |= {name: own[name], f"{name}_is_right": bool(own[name]) and scores[name] == 1}
        return sample | {BEFORE: values[BEFORE]["answer"], "before_is_right": scores[BEFORE] == 1}
