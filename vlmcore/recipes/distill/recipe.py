"""Distillation's steps: the teacher's answers if it writes them, its distributions, training, and
the evaluation of both models."""

import logging
from functools import cached_property, partial

from vlmcore.config.methods import CrossEntropy
from vlmcore.config.server import Server
from vlmcore.data.examples import Examples, origin
from vlmcore.errors import InputError
from vlmcore.evaluation.evaluator import Evaluation
from vlmcore.evaluation.judging import Judging
from vlmcore.models.causal import CausalModel
from vlmcore.models.families.registry import family_of
from vlmcore.models.processing.text import TextProcessing
from vlmcore.models.source import Source, resolve_model
from vlmcore.recipes.distill.config import Distill, DistillConfig
from vlmcore.recipes.distill.encoder import (
    TEXT_ALONE,
    DistillEncoder,
    as_teacher,
    with_written_answers,
    written_ids,
)
from vlmcore.recipes.distill.evaluation import DistillEvaluator, Divergences, EvaluateWithTeacher
from vlmcore.recipes.distill.objective import DistillObjective
from vlmcore.recipes.distill.teacher import TeacherAnswers, TopTokens, tokens_in_use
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
from vlmcore.steps.server import ServerAnswers, require_client
from vlmcore.steps.train import Train
from vlmcore.store.root import Store
from vlmcore.store.tables import Table
from vlmcore.train.objective import Objective

_TEACHER = "distill.teacher"
_SHOWN = 10

log = logging.getLogger(__name__)


class DistillRecipe(CausalRecipe[DistillConfig, TextProcessing]):
    """Answers, teacher, train and evaluate."""

    @property
    def steps(self) -> list[Step]:
        method = self.method
        answers = Precompute(
            self,
            "answers",
            model=None if method.server else lambda: self.teacher,
            compute=self._writer,
            rows=lambda: {split: self._asking(rows) for split, rows in self.rows().items()},
            dtype=lambda: self._teacher_dtype,
            like_base=False,
            summarise=self._writing,
        )
        written = [answers] if method.answers == "teacher" else []
        teacher = Precompute(
            self,
            "teacher",
            reads=written,
            model=lambda: self.teacher,
            compute=self._top_tokens,
            rows=self._to_store,
            needed=method.top_k > 0,
            dtype=lambda: self._teacher_dtype,
            like_base=False,
            most_bytes=self._most_bytes,
        )

        def objective() -> Objective:
            if method.top_k:
                return DistillObjective(method, self.packing, teacher.job())
            return SftObjective(CrossEntropy(), self.packing)

        def scores() -> Scores:
            limit = method.max_new_tokens if self._generates else None
            if method.top_k:
                return Divergences(self.packing, limit, teacher.job())
            return Scores(self.packing, limit)

        train = Train(
            self,
            "train",
            reads=written,
            start=lambda: self.base,
            objective=objective,
            rows=lambda: self._taught,
            settings=self.config.train,
            teacher_bytes=self._teacher_bytes if method.online else None,
        )
        evaluate = EvaluateWithTeacher(
            self,
            reads=[train],
            model=train.model,
            against=train.start,
            compute=scores,
            rows=train.rows,
            evaluator=lambda: DistillEvaluator(
                self.config.evaluate,
                self.own_metric,
                match=None,
                suited=self.suited_metric,
                method=method,
                generates=self._generates,
            ),
            keyed=lambda rows, _: rows.aliased(key="identity"),
            teacher=self._teacher_on_trial,
        )
        return [Prepare(self), *written, teacher, train, *with_judge(evaluate)]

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
        if self.method.server:
            require_client("distill.server")
        if not self.method.teacher:
            return Pins()
        with resolving(_TEACHER):
            own = self.method.teacher.model_copy(update={"system_prompt": self._system_prompt})
            teacher = resolve_model(own, self.store)
            teacher.require_readable()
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
        return self.step("train", Train).schedule(self.prepared["train"].examples).passes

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
        return self._top_tokens().weight_bytes(self.teacher, self._teacher_dtype)

    def _top_tokens(self) -> TopTokens:
        return TopTokens(self._teacher_processing, self.method, self._teacher_dtype)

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

    def _writing(self) -> Evaluation:
        table, rows = self.step("answers", Precompute).filled(), self._answered["train"]
        if left_out := [why for _, own in self._written.values() for why in own]:
            shown = "; ".join(left_out[:_SHOWN])
            log.warning("%d rows are left out for the teacher's answer: %s", len(left_out), shown)
        cut = [table[key]["cut"] for key in rows.column("prompt_key")]
        return Evaluation({"rows_kept": len(rows), "cut_share": sum(cut) / max(1, len(cut))})

    @cached_property
    def _written(self) -> dict[str, tuple[Examples, list[str]]]:
        answers, teacher = self.step("answers", Precompute), self.encoder.teacher
        table, failed, shares = answers.filled(), answers.failed_keys(), self.method.top_k > 0
        limits = self.max_length, teacher.max_length if shares and teacher else 2**31
        ids_of = partial(written_ids, processing=self.processing, shares_tokens=shares)
        return {
            split: with_written_answers(rows.without(failed, "prompt_key"), table, ids_of, limits)
            for split, rows in self.rows().items()
        }

    @property
    def _answered(self) -> Splits:
        if self.method.answers == "data":
            return self.rows()
        return {split: rows for split, (rows, _) in self._written.items()}

    def _to_store(self) -> Splits:
        """An online teacher's held-out rows are stored too, since evaluation reads them."""
        kept = (split for split in self._answered if split != "train" or not self.method.online)
        none = self._answered["train"].select(slice(0))
        return {"train": as_teacher(none)} | {x: as_teacher(self._answered[x]) for x in kept}

    def _most_bytes(self) -> int:
        """While the answers are still to be written."""
        if not self.method.top_k:
            return 0
        stored = (
            rows
            for split, rows in self.rows().items()
            if split != "train" or not self.method.online
        )
        return (
            sum(map(len, stored)) * self.method.max_new_tokens * self._top_tokens().target_bytes()
        )

    @property
    def _taught(self) -> Splits:
        """Keyed so that a row which failed in the teacher is left out."""
        return {split: rows.aliased(key="teacher_key") for split, rows in self._answered.items()}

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

    def _teacher_on_trial(self) -> Candidate | Table | None:
        if self.pins.rivals:
            return None
        if not self._generates or self.suited_metric == "rouge_l":  # it has no loss to be judged by
            return None
        if self.method.answers == "teacher":
            return self.step("answers", Precompute).filled()
        own = self.teacher, self._writer(temperature=0), self._asking
        return Candidate(*own, features=None, merge=True, dtype=self._teacher_dtype)
