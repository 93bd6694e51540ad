"""Monet's steps: which model each starts from, which rows it reads and who teaches it."""

from dataclasses import replace
from functools import cached_property

import torch

from vlmcore.config.data import Data
from vlmcore.config.evaluation import Decoding
from vlmcore.config.run import ModelSettings
from vlmcore.data.examples import Example, Examples
from vlmcore.data.latent_tags import without_tags
from vlmcore.errors import InputError
from vlmcore.evaluation.judging import Judging
from vlmcore.hashing import digest
from vlmcore.kernels.latent_visibility import Visibility
from vlmcore.models.export.folder import generation_settings
from vlmcore.models.processing.staged import StagedProcessing
from vlmcore.models.sizes import weight_bytes
from vlmcore.models.source import Source, resolve_model
from vlmcore.models.towers import tower_of
from vlmcore.recipes.monet.config import EPOCHS, VLPO, MonetConfig, Vlpo
from vlmcore.recipes.monet.encoder import MonetEncoder
from vlmcore.recipes.monet.evaluation import (
    TABLE,
    Answers,
    LatentFinishing,
    MonetEvaluator,
    with_donors,
)
from vlmcore.recipes.monet.generation import MonetAnswerer
from vlmcore.recipes.monet.gradient import Aligning, target_roles
from vlmcore.recipes.monet.marks import TOKENS
from vlmcore.recipes.monet.objective import Masking, MonetObjective
from vlmcore.recipes.monet.plot import alignment_plot
from vlmcore.recipes.monet.teachers import ALIGNED, Latents, Representations, Teacher
from vlmcore.recipes.monet.views import STEPS, View
from vlmcore.recipes.monet.vlpo import LatentRollouts
from vlmcore.steps.causal import VisionRecipe
from vlmcore.steps.evaluate import Evaluate
from vlmcore.steps.judge import with_judge
from vlmcore.steps.pins import Pins, resolving
from vlmcore.steps.precompute import Precompute
from vlmcore.steps.recipe import Prepare, Splits, Step
from vlmcore.steps.reinforce.rewards import Rewards, as_rewarded
from vlmcore.steps.reinforce.step import Reinforce
from vlmcore.steps.train import Train


class MonetRecipe(VisionRecipe[MonetConfig]):
    """Three stages with a teacher's table between each two, perhaps VLPO, and evaluate."""

    @property
    def steps(self) -> list[Step]:
        stage1 = self._stage("stage1")
        reps = self._teacher("teacher_reps", Representations, stage1, student="stage2")
        stage2 = self._stage("stage2", start=stage1, teacher=reps)
        latents = self._teacher("teacher_latents", Latents, stage2, student="stage3")
        stage3 = self._stage("stage3", start=stage1, teacher=latents)
        stages = (
            [stage3, self._vlpo(stage3, vlpo)] if (vlpo := self.config.monet.vlpo) else [stage3]
        )
        evaluate: Evaluate = Evaluate(
            self,
            reads=stages[-1:],
            model=stages[-1].model,
            compute=lambda: self._answers(evaluate.asked(), self._last_view),
            against=stage1.start,
            compute_before=lambda: self._answers(None, self._first_view),
            between={"stage3": lambda: self._before_vlpo(stage3)} if vlpo else {},
            rows=stage3.rows,
            evaluator=lambda: MonetEvaluator(
                self.config.evaluate,
                self.own_metric,
                match=self.config.monet.match,
                suited=self.suited_metric,
            ),
            table=TABLE,
            finishing=LatentFinishing,
            keyed=lambda rows, table: (
                with_donors(rows) if table == TABLE else rows.in_canonical_order()
            ),
        )
        return [Prepare(self), stage1, reps, stage2, latents, *stages, *with_judge(evaluate)]

    @property
    def lets_references_choose(self) -> bool:
        return not self.config.monet.match

    @property
    def base(self) -> Source:
        """The starting model, with Monet's tokens."""
        return self._with_tokens[0]

    @cached_property
    def processing(self) -> StagedProcessing:
        return self._with_tokens[1]

    @cached_property
    def views(self) -> dict[str, View]:
        return {step: View.of(step, self.config.monet, self.processing) for step in STEPS}

    @cached_property
    def encoder(self) -> MonetEncoder:
        reader = self.processing.image_reader(self.config.data)
        return MonetEncoder(
            *(self.processing, self.base.processing, reader, self.max_length, self.views),
            self.config.monet.allow_no_observation,
            judging=Judging.of(self.config),
        )

    @cached_property
    def layers(self) -> list[int]:
        chosen = self.config.monet.layers
        last = self.processing.config.get_text_config().num_hidden_layers
        if isinstance(chosen, str):
            return list(range(last + 1)) if chosen == "all" else [last]
        if max(chosen) > last:
            raise InputError(f"monet.layers: this model has layers 0 to {last}, not {max(chosen)}")
        return sorted(set(chosen))

    def _weight_bytes(self) -> int:
        return weight_bytes(self.source.model_dump_json(), self.dtype)

    def check_model(self) -> None:
        super().check_model()
        _ = self.layers

    def resolve_names(self) -> Pins:
        paths = {f"monet.{stage}.model": self.config.monet.stage(stage).model for stage in EPOCHS}
        return Pins(models={key: self._resolve(key, path) for key, path in paths.items() if path})

    def features_pay(self) -> bool:
        """An online teacher is chosen to spare the disk."""
        return self.config.monet.teacher == "stored" and super().features_pay()

    def keeps_its_tower(self) -> bool:
        models = (self.source, *self.pins.models.values())
        towers = {digest(tower_of(model, self.store).fingerprints) for model in models}
        return super().keeps_its_tower() and len(towers) == 1

    def preview(self, example: Example) -> list[tuple[str, bool]]:
        """As stage 2 reads it, with both helper images and latents."""
        layout = self.views["stage2"].layout(example)
        targets = target_roles(self.config.monet)
        return self.processing.preview(layout.ids.tolist(), [r in targets for r in layout.roles])

    def answerer(self, data: Data, decoding: Decoding) -> MonetAnswerer:
        # Each stage sizes an image differently, so training left the boxes as written.
        data = data.model_copy(update={"boxes": data.boxes or "as_written"})
        plain = super().answerer(data, decoding)
        return MonetAnswerer(decoding, plain.encoder, self.views["stage3"])

    @cached_property
    def _with_tokens(self) -> tuple[Source, StagedProcessing]:
        return self._add_tokens(self.source)

    def _add_tokens(self, source: Source) -> tuple[Source, StagedProcessing]:
        processing = self.family.read_processing(source)
        return source.with_tokens(processing.add_tokens(list(TOKENS)), self.store), processing

    def _given(self, stage: str) -> Source | None:
        """A finished stage 3 leaves nothing to train, so it stands for the other stages too."""
        models = self.pins.models
        return models.get(f"monet.{stage}.model") or models.get("monet.stage3.model")

    def _resolve(self, setting: str, path: str) -> Source:
        own = self.config.model.model_dump(include={"trust_remote_code", "quantize"})
        with resolving(setting):
            source = resolve_model(ModelSettings(path=path, **own), self.store)
            if source.model_type != self.source.model_type:
                raise InputError(f"it is a {source.model_type}, not a {self.source.model_type}")
            # Later stages write their processor from this one, and it must be the run's.
            settings = source.image_settings | self.source.image_settings
            source = source.model_copy(
                update={"image_settings": settings, "chat": source.chat | self.source.chat}
            )
            source, processing = self._add_tokens(source.fingerprinted(self.store))
            self._require_like_base(processing)
            size = generation_settings(source).get("monet", {}).get("latent_size")
            has_latents = setting != "monet.stage1.model"
            if has_latents and size not in (None, self.config.monet.latent_size):
                raise InputError(f"it was trained with monet.latent_size={size}. Set that too.")
        return source

    def _require_like_base(self, other: StagedProcessing) -> None:
        """All stages read the same prepared tokens, and align states of one shape."""
        if other.tokenizer.get_vocab() != self.processing.tokenizer.get_vocab():
            raise InputError("its tokenizer differs from that of model.path")
        for name in ("hidden_size", "num_hidden_layers"):
            found, wanted = (
                getattr(p.config.get_text_config(), name) for p in (other, self.processing)
            )
            if found != wanted:
                raise InputError(f"its {name} is {found}, and that of model.path is {wanted}")

    def _packing(self, step: str) -> View:
        return replace(self.views[step], processing=self.packing)

    def _stage(
        self, stage: str, start: Train | None = None, teacher: Precompute | None = None
    ) -> Train:
        method, settings = self.config.monet, self.config.stage_settings(stage)

        def objective() -> MonetObjective:
            view, emphasis = self._packing(stage), method.emphasis(stage)
            found = MonetObjective(view, self.base.processing, emphasis, method)
            if teacher and not step.given:
                found.aligning, found.teacher = self._aligning(stage), teacher.job()
            if stage == "stage3" and (mask := method.stage3.image_mask):
                schedule = step.schedule(step.usable(step.rows())["train"])
                found.masking = Masking(mask, self.config.seed, schedule.steps)
            return found

        step = Train(
            self,
            stage,
            reads=[start, *(teacher.reads or ())] if start and teacher else [],
            start=start.model if start else lambda: self.base,
            objective=objective,
            rows=lambda: self._as_read_by(stage),
            settings=settings,
            given=self._given(stage),
            teacher_bytes=self._weight_bytes if method.teacher == "online" and teacher else None,
            summarise=alignment_plot,
        )
        return step

    def _teacher(self, name: str, kind: type[Teacher], stage: Train, student: str) -> Precompute:
        method = self.config.monet

        def compute() -> Teacher:
            width = self.processing.config.get_text_config().hidden_size
            return kind(
                *(self._packing(name), self.base.processing, self.layers, self._align_at(student)),
                *(method.latent_size, width * getattr(torch, self.dtype).itemsize),
            )

        def rows() -> Splits:
            """Only a student that evaluates as it trains aligns on the held-out rows."""
            found = self._as_read_by(name)
            evaluates = self.config.stage_settings(student).eval_every
            return {split: own for split, own in found.items() if evaluates or split != "eval"}

        needed = method.teacher == "stored" and not self._given(student)
        return Precompute(
            self, name, reads=[stage], model=stage.model, compute=compute, rows=rows, needed=needed
        )

    def _vlpo(self, stage3: Train, method: Vlpo) -> Reinforce:
        generation = self.config.generation_settings()
        generation["monet"]["latent_size"] = method.latent_size
        return Reinforce(
            self,
            VLPO,
            reads=[stage3],
            start=stage3.model,
            rows=lambda: {
                split: as_rewarded(rows, method.max_new_tokens, self.max_length)
                for split, rows in stage3.rows().items()
            },
            settings=self.config.stage_settings(VLPO),
            generation=generation,
            method=method,
            rollouts=lambda: LatentRollouts(self.packing, method, self.max_length, self._last_view),
            rewards=lambda: replace(
                Rewards.of(method, "monet.vlpo", self.functions), plain=without_tags
            ),
        )

    @property
    def _first_view(self) -> View:
        """A starting model that has no latents yet sees all of its prompt."""
        view = self._packing("stage3")
        return replace(view, visibility=Visibility()) if self.base.added_tokens else view

    @property
    def _last_view(self) -> View:
        method = self.config.monet
        return replace(self._packing("stage3"), latent_size=(method.vlpo or method).latent_size)

    def _before_vlpo(self, stage3: Train) -> tuple[Source, Answers]:
        return stage3.model(), self._answers(None, self._packing("stage3"))

    def _answers(self, held_out: Examples | None, view: View) -> Answers:
        return Answers(view, self.base.processing, self.config.monet.max_new_tokens, held_out)

    def _align_at(self, stage: str) -> str:
        return self.config.monet.aligned if stage == "stage2" else "latents"

    def _aligning(self, stage: str) -> Aligning:
        method = self.config.monet
        alpha, weight = method.alignment_weight, method.latent_weight
        weights = (weight * alpha, 0.0) if stage == "stage2" and weight else (alpha, alpha)
        return Aligning(ALIGNED[self._align_at(stage)], self.layers, method.cosine_axis, *weights)

    def _as_read_by(self, step: str) -> Splits:
        """With that step's lengths as `tokens`, which is what packs are planned by."""
        found = {}
        for split, rows in self.rows().items():
            table = rows.table.drop_columns("tokens")
            table = table.append_column("tokens", table[f"tokens_{step}"])
            found[split] = Examples(table, rows.positions)
        return found
