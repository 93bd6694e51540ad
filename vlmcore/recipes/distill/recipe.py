"""Distillation's steps: the teacher's answers if it writes them, its distributions, training, and
the evaluation of both models."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from vlmcore.config.methods import CrossEntropy
from vlmcore.config.server import Server
from vlmcore.data.examples import Examples, origin
from vlmcore.errors import InputError
from vlmcore.evaluation.evaluator import Evaluation
from vlmcore.evaluation.judging import Judging
from vlmcore.hashing import seed_from
from vlmcore.models.causal import CausalModel
from vlmcore.models.families.registry import family_of
from vlmcore.models.processing.text import TextProcessing
from vlmcore.models.source import Source, resolve_model
from vlmcore.models.templates import split_prelude
from vlmcore.recipes.distill.config import Distill, DistillConfig
from vlmcore.recipes.distill.encoder import (
    TEXT_ALONE,
    DistillEncoder,
    as_teacher,
    with_written_answers,
    written_ids,
)
from vlmcore.recipes.distill.evaluation import (
    Audition,
    DistillEvaluator,
    Divergences,
    EvaluateWithTeacher,
)
from vlmcore.recipes.distill.objective import DistillObjective
from vlmcore.recipes.distill.teacher import (
    Distributions,
    HeadInputs,
    TeacherAnswers,
    TopTokens,
    tokens_in_use,
)
from vlmcore.steps.causal import CausalRecipe
from vlmcore.steps.encoding import answer_ids
from vlmcore.steps.evaluate import Candidate
from vlmcore.steps.imitation.encoder import SftEncoder
from vlmcore.steps.imitation.objective import SftObjective
from vlmcore.steps.imitation.scores import Scores
from vlmcore.steps.judge import with_judge
from vlmcore.steps.pins import Pins, resolving
from vlmcore.steps.precompute import Precompute
from vlmcore.steps.recipe import Prepare, Splits, Step
from vlmcore.steps.sampler import Sampler
from vlmcore.steps.server import ServerAnswers
from vlmcore.steps.train import Train
from vlmcore.store.root import Store
from vlmcore.store.tables import Table
from vlmcore.train.objective import Objective

_TEACHER = "distill.teacher"
_SHOWN = 10

log = logging.getLogger(__name__)


class DistillRecipe(CausalRecipe[DistillConfig, TextProcessing]):
    """Audition, answers, teacher, train and evaluate. On-policy rounds take `train`'s place."""

    @property
    def steps(self) -> list[Step]:
        method, is_on_policy = self.method, self.method.answers == "student"
        answers = Precompute(
            self,
            "answers",
            reads=[],
            model=None if method.server else lambda: self.teacher,
            compute=self._writer,
            rows=lambda: {split: self._asking(rows) for split, rows in self._to_answer().items()},
            dtype=lambda: self._teacher_dtype,
            like_base=False,
            summarise=None if is_on_policy else partial(self._writing, "answers"),
        )
        written = [] if method.answers == "data" else [answers]
        teacher = self._teacher_step("teacher", written, lambda: self._answered)
        if is_on_policy:
            training = self._rounds(written)
        else:
            training = [self._train("train", written, teacher, lambda: self._answered)]
        train = training[-1]
        assert isinstance(train, Train)

        def scores() -> Scores:
            limit = method.max_new_tokens if self._generates else None
            if method.top_k:
                return Divergences(self.packing, limit, teacher.job())
            return Scores(self.packing, limit)

        evaluate = EvaluateWithTeacher(
            self,
            reads=[train],
            model=train.model,
            against=lambda: self.base,
            compute=scores,
            rows=lambda: _as_taught(self._answered),
            evaluator=self._evaluator,
            keyed=lambda rows, _: rows.aliased(key="identity"),
            teacher=self._teacher_on_trial,
        )
        steps = [*self._audition(), *written, teacher, *training, *with_judge(evaluate)]
        return [Prepare(self), *steps]

    def _audition(self) -> list[Step]:
        if self.method.allow_weak_teacher or not (
            self.config.data.holds_out and self.method.generate
        ):
            return []

        def models() -> dict[str, Candidate]:
            if not self._scores_the_teacher:
                return {}
            own = Sampler(self.packing, 0, self.method.max_new_tokens, 0, "distill")
            student = Candidate(self.base, TeacherAnswers(own), lambda x: x, self.features, True)
            return {"the student": student, "the teacher": self._answering_teacher()}

        step = Audition(
            self, "audition", reads=[], rows=self.rows, models=models, evaluator=self._evaluator
        )
        return with_judge(step)

    def _rounds(self, reads: Sequence[Step]) -> list[Step]:
        """Teacher and student are never in memory together."""
        steps: list[Step] = []
        for number in range(1, self.method.rounds + 1):
            steps += self._round(number, steps[-1:] or reads)
        return steps

    def _round(self, number: int, reads: Sequence[Step]) -> list[Step]:
        start = reads[0].model if isinstance(reads[0], Train) else lambda: self.base
        drawn = 1, self.method.max_new_tokens, seed_from(self.config.seed, number), "distill"
        sample = Precompute(
            self,
            name := f"sample{number}",
            reads=reads,
            model=start,
            compute=lambda: TeacherAnswers(Sampler(self.packing, *drawn)),
            rows=lambda: {"train": self._own_prompts()},
            summarise=partial(self._writing, name),
        )

        def rows() -> Splits:
            return {"train": self._written(name)["train"][0]}

        teacher = self._teacher_step(f"teacher{number}", [sample], rows)
        own = f"train{number}", [sample], teacher, lambda: self._answered | rows()
        return [sample, teacher, replace(self._train(*own), start=start)]

    def _teacher_step(
        self, name: str, reads: Sequence[Step], rows: Callable[[], Splits]
    ) -> Precompute:
        def to_store() -> Splits:
            """An online teacher's held-out rows are stored too, since evaluation reads them."""
            found = rows()
            found = found | (
                {"train": found["train"].select(slice(0))} if self.method.online else {}
            )
            return {split: as_teacher(own) for split, own in found.items()}

        return Precompute(
            self,
            name,
            reads=reads,
            model=lambda: self.teacher,
            compute=lambda: self._distributions,
            rows=to_store,
            needed=bool(self.method.top_k),
            dtype=lambda: self._teacher_dtype,
            like_base=False,
            most_bytes=partial(self._most_bytes, name),
        )

    def _train(
        self, name: str, reads: Sequence[Step], teacher: Precompute, rows: Callable[[], Splits]
    ) -> Train:
        def objective() -> Objective:
            if self.method.top_k:
                return DistillObjective(self.method, self.packing, teacher.job())
            return SftObjective(CrossEntropy(), self.packing)

        return Train(
            self,
            name,
            reads=reads,
            start=lambda: self.base,
            objective=objective,
            rows=lambda: _as_taught(rows()),
            settings=self.config.train,
            teacher_bytes=self._teacher_bytes,
        )

    def _evaluator(self) -> DistillEvaluator:
        return DistillEvaluator(
            self.config.evaluate,
            self.own_metric,
            match=None,
            suited=self.suited_metric,
            method=self.method,
            generates=self._generates,
        )

    @property
    def method(self) -> Distill:
        return self.config.distill

    @property
    def lets_references_choose(self) -> bool:
        return self._generates

    @property
    def loss_name(self) -> str:
        return "kl" if self.method.top_k else "loss"

    @property
    def teacher(self) -> Source:
        return self.pins.models[_TEACHER]

    @property
    def language_models(self) -> list[Source]:
        return [self.source, *self.pins.models.values()]

    @classmethod
    def open(cls, config: DistillConfig, store: Store) -> "DistillRecipe":
        """The teacher is looked up first, since each row is encoded for it too."""
        recipe = cls(config, store, resolve_model(config.model, store))
        recipe.pins = recipe.resolve_names()
        recipe.check_model()
        return recipe

    def resolve_names(self) -> Pins:
        if not self.method.teacher:
            return Pins()
        with resolving(_TEACHER):
            teacher = resolve_model(own := self.method.teacher, self.store)
            teacher.require_readable()
            if self._system_prompt is not None and not _has_system_prompt(teacher):
                own = own.model_copy(update={"system_prompt": self._system_prompt})
                teacher = resolve_model(own, self.store)
        return Pins(models={_TEACHER: teacher})

    @property
    def servers(self) -> list[Server]:
        return [*filter(None, [self.method.server]), *super().servers]

    def check_model(self) -> None:
        super().check_model()
        if not self.method.top_k:
            return
        own, other = self.processing, self._teacher_processing
        if own.tokenizer.get_vocab() != other.tokenizer.get_vocab():
            raise InputError(f"{_TEACHER}: its tokenizer is not the student's. {TEXT_ALONE}")
        if tokens_in_use(own) < tokens_in_use(other):
            raise InputError(f"{_TEACHER}: it has tokens that the student lacks. {TEXT_ALONE}")
        if answer_ids(own, "An answer.") != answer_ids(other, "An answer."):
            raise InputError(
                f"{_TEACHER}: its chat template begins or ends an answer with other tokens than "
                f"the student's. Give both the same chat_template. {TEXT_ALONE}"
            )

    @cached_property
    def encoder(self) -> DistillEncoder:
        def of(processing: TextProcessing, source: Source, judging: Judging) -> SftEncoder:
            limit = min(self.config.data.max_length, processing.length_limit)
            reader = processing.image_reader(self.config.data)
            return SftEncoder(processing, source.processing, reader, limit, judging=judging)

        student = of(self.processing, self.source, Judging.of(self.config))
        teacher = (
            of(self._teacher_processing, self.teacher, Judging()) if self.pins.models else None
        )
        needs_answer, for_server = self.method.answers == "data", bool(self.method.server)
        return DistillEncoder(student, teacher, needs_answer, for_server, self._system_prompt)

    def passes(self) -> float:
        return sum(x.schedule(self.prepared["train"].examples).passes for x in self.steps_of(Train))

    @cached_property
    def _teacher_processing(self) -> TextProcessing:
        with resolving(_TEACHER):
            if not issubclass(family := family_of(self.teacher), CausalModel):
                raise InputError(f"a {self.teacher.model_type} is not a causal model")
            return family.read_processing(self.teacher)

    @property
    def _system_prompt(self) -> str | None:
        """The teacher is told what the student is, unless it has its own."""
        own = self.method.teacher.system_prompt if self.method.teacher else None
        return self.config.model.system_prompt if own is None else own

    @property
    def _teacher_dtype(self) -> str:
        own = self.method.teacher.dtype if self.method.teacher else "auto"
        return self.dtype if own == "auto" else own

    def _teacher_bytes(self) -> int:
        """Of what each rank holds of it."""
        if not self.method.top_k:
            return 0
        own = self._distributions
        head = own.target_bytes() * own.vocabulary * isinstance(own, HeadInputs)
        return head + (
            own.weight_bytes(self.teacher, self._teacher_dtype) if self.method.online else 0
        )

    @cached_property
    def _distributions(self) -> Distributions:
        own = self._teacher_processing, self.method, self._teacher_dtype
        if self.method.top_k != "all":
            return TopTokens(*own)
        if family_of(self.teacher).route.head != "chunked":
            raise InputError(
                f"distill.top_k: all needs a teacher whose logits come from one linear layer, and "
                f"a {self.teacher.model_type}'s do not. Give a number."
            )
        return HeadInputs(*own, self.teacher)

    def _writer(self, temperature: float | None = None) -> TeacherAnswers | ServerAnswers:
        method, seed = self.method, self.config.seed
        if method.server:
            asked = method.max_new_tokens, method.answer_temperature, seed, self.pins.session
            return ServerAnswers(method.server, "distill.server", *asked)
        temperature = method.answer_temperature if temperature is None else temperature
        own = self._teacher_processing, temperature, method.max_new_tokens
        return TeacherAnswers(Sampler(*own, seed, "distill"))

    def _asking(self, rows: Examples) -> Examples:
        return (rows if self.method.server else as_teacher(rows)).aliased(key="prompt_key")

    def _to_answer(self) -> Splits:
        """By the teacher. On-policy, only the rows that measure the student need that."""
        rows = self.rows()
        if self.method.answers == "student":
            rows["train"] = rows["train"].select(slice(0))
        return rows

    def _own_prompts(self) -> Examples:
        return self.rows()["train"].aliased(prompt_key="key")

    def _writing(self, step: str) -> Evaluation:
        table, written = self.step(step, Precompute).filled(), self._written(step)
        if left_out := [why for _, own in written.values() for why in own]:
            shown = "; ".join(left_out[:_SHOWN])
            log.warning("%s: %d rows are left out for their answer: %s", step, len(left_out), shown)
        cut = [table[key]["cut"] for key in written["train"][0].column("prompt_key")]
        return Evaluation({"rows_kept": len(cut), "cut_share": sum(cut) / max(1, len(cut))})

    @cached_property
    def _written(self) -> Callable[[str], dict[str, tuple[Examples, list[str]]]]:
        """The rows with the answers that a step wrote, and why any is left out."""

        @cache
        def written(step: str) -> dict[str, tuple[Examples, list[str]]]:
            answers, teacher = self.step(step, Precompute), self.encoder.teacher
            table, failed, shares = answers.filled(), answers.failed_keys(), bool(self.method.top_k)
            limits = self.max_length, teacher.max_length if shares and teacher else 2**31
            ids_of = partial(written_ids, processing=self.processing, shares_tokens=shares)
            asked = self._to_answer() if step == "answers" else {"train": self._own_prompts()}
            return {
                split: with_written_answers(
                    own.without(failed, "prompt_key"), table, ids_of, limits
                )
                for split, own in asked.items()
            }

        return written

    @property
    def _answered(self) -> Splits:
        if self.method.answers == "data":
            return self.rows()
        return {split: rows for split, (rows, _) in self._written("answers").items()}

    def _most_bytes(self, step: str) -> int:
        """While the answers are still to be written."""
        if not self.method.top_k:
            return 0
        asked = self._to_answer() if step == "teacher" else {"train": self.rows()["train"]}
        stored = (own for split, own in asked.items() if split != "train" or not self.method.online)
        return (
            sum(map(len, stored)) * self.method.max_new_tokens * self._distributions.target_bytes()
        )

    @cached_property
    def _generates(self) -> bool:
        """Answers are generated if they can be scored."""
        held_out, scoring = self.rows().get("eval"), self.config.evaluate
        if not (held_out and self.method.generate):
            return False
        lacking = held_out.where(not text.strip() for text in held_out.column("answer"))
        if not lacking or scoring.own_metric or scoring.judge:
            return True
        if scoring.metric or len(lacking) < len(held_out):
            raise InputError(
                f"{origin(lacking[0])} is held out, and has no answer to score by. Give it one, "
                "or set distill.generate: false."
            )
        return False

    @property
    def _scores_the_teacher(self) -> bool:
        """Long answers are judged by a loss, which it has none of."""
        return self._generates and self.suited_metric != "rouge_l"

    def _answering_teacher(self) -> Candidate:
        """Where it writes the answers anyway, these are the same."""
        writer = self._writer(0 if self.method.answers == "data" else None)
        model = None if self.method.server else self.teacher
        return Candidate(model, writer, self._asking, None, merge=True, dtype=self._teacher_dtype)

    def _teacher_on_trial(self) -> Candidate | Table | None:
        if self.pins.rivals or not self._scores_the_teacher:
            return None
        if self.method.answers == "data":
            return self._answering_teacher()
        return self.step("answers", Precompute).filled()


def _has_system_prompt(model: Source) -> bool:
    """From its settings, or from the run that trained it."""
    if "system_prompt" in model.chat or not issubclass(family := family_of(model), CausalModel):
        return True
    return bool(split_prelude(family.read_processing(model).format.chat.template)[0])


def _as_taught(splits: Splits) -> Splits:
    """Keyed so that a row which failed in the teacher is left out."""
    return {split: rows.aliased(key="teacher_key") for split, rows in splits.items()}
