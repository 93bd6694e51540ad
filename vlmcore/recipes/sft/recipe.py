"""SFT's steps: training, then the held-out loss and answers before and after it."""

from abc import abstractmethod
from contextlib import suppress
from functools import cached_property

from vlmcore.config.data import Data
from vlmcore.config.evaluation import Decoding
from vlmcore.data.examples import Example
from vlmcore.errors import InputError
from vlmcore.evaluation.judging import Judging
from vlmcore.models.families.registry import is_masked
from vlmcore.models.processing.text import TextProcessing
from vlmcore.models.source import Source
from vlmcore.precompute.computation import Computation
from vlmcore.recipes.sft.config import SftConfig
from vlmcore.recipes.sft.diffusion import DiffusionObjective, DiffusionScores
from vlmcore.recipes.sft.diffusion_encoder import DiffusionEncoder
from vlmcore.recipes.sft.evaluation import SftEvaluator
from vlmcore.steps.causal import CausalRecipe
from vlmcore.steps.evaluate import Evaluate
from vlmcore.steps.imitation.encoder import SftEncoder
from vlmcore.steps.imitation.objective import SftLoss, SftObjective
from vlmcore.steps.imitation.scores import Scores
from vlmcore.steps.judge import with_judge
from vlmcore.steps.masked.answerer import MaskedAnswerer
from vlmcore.steps.recipe import Prepare, Recipe, Step
from vlmcore.steps.train import Train
from vlmcore.store.root import Store

_NO_ROUTER = "sft.router_loss_weight: this model is not a mixture of experts"


class _Sft(Recipe[SftConfig]):
    @property
    def steps(self) -> list[Step]:
        train = Train(
            self,
            "train",
            start=lambda: self.base,
            objective=self.objective,
            rows=self.rows,
            settings=self.config.train,
        )
        evaluate = Evaluate(
            self,
            reads=[train],
            model=train.model,
            against=train.start,
            compute=self._held_out_scores,
            rows=self.rows,
            evaluator=self._evaluator,
        )
        return [Prepare(self), train, *with_judge(evaluate)]

    @property
    def lets_references_choose(self) -> bool:
        return self.config.sft.generate and not self.config.sft.match

    @property
    def loss_name(self) -> str:
        return "loss"

    @abstractmethod
    def objective(self) -> SftLoss: ...

    @abstractmethod
    def scores(self, max_new_tokens: int | None) -> Computation: ...

    def _held_out_scores(self) -> Computation:
        method = self.config.sft
        return self.scores(method.max_new_tokens if method.generate else None)

    def _evaluator(self) -> SftEvaluator:
        method, scoring, suited = self.config.sft, self.config.evaluate, self.suited_metric
        return SftEvaluator(
            scoring, self.own_metric, match=method.match, suited=suited, method=method
        )


class SftRecipe(_Sft, CausalRecipe[SftConfig, TextProcessing]):
    """Train a causal model on its rows' answers, and evaluate."""

    @classmethod
    def of(cls, config: SftConfig, store: Store, source: Source) -> _Sft:
        """A subclass takes causal models alone, since the other class would lack its steps."""
        with suppress(InputError):  # listing the steps needs no model
            if cls is SftRecipe and source.weights and is_masked(source):
                return DiffusionSftRecipe(config, store, source)
        return cls(config, store, source)

    def objective(self) -> SftObjective:
        return SftObjective(self.config.sft, self.packing, self._new_ids())

    @property
    def base(self) -> Source:
        return self._with_tokens[0]

    @cached_property
    def processing(self) -> TextProcessing:
        return self._with_tokens[1]

    @cached_property
    def _with_tokens(self) -> tuple[Source, TextProcessing]:
        processing, texts = self.family.read_processing(self.source), self.config.sft.new_tokens
        added = processing.add_tokens(texts, special=False) if texts else []
        return self.source.with_tokens(added, self.store), processing

    def _new_ids(self) -> list[int]:
        return sorted(
            set(self.processing.tokenizer.convert_tokens_to_ids(self.config.sft.new_tokens))
        )

    def scores(self, max_new_tokens: int | None) -> Scores:
        return Scores(self.packing, max_new_tokens)

    @cached_property
    def encoder(self) -> SftEncoder:
        reader = self.processing.image_reader(self.config.data)
        own = self.processing, self.base.processing, reader, self.max_length
        return SftEncoder(*own, judging=Judging.of(self.config))

    def check_model(self) -> None:
        super().check_model()
        if self.config.sft.mask_token_id is not None:
            raise InputError("sft.mask_token_id: this model is not a diffusion model")
        text = self.processing.config.get_text_config()
        has_more_tables = getattr(text, "hidden_size_per_layer_input", None)
        if self.config.sft.new_tokens and self.config.train.lora and has_more_tables:
            raise InputError(
                "sft.new_tokens: this model embeds each token for each layer too, which an adapter "
                "cannot hold. Train it in full."
            )
        if self.config.sft.router_loss_weight:
            if not getattr(text, "num_experts_per_tok", None):
                raise InputError(_NO_ROUTER)
            if not self.family.gives_router_logits:
                raise InputError("sft.router_loss_weight: vlmflow cannot read this model's routers")

    def passes(self) -> float:
        return self.step("train", Train).schedule(self.prepared["train"].examples).passes


class DiffusionSftRecipe(_Sft):
    """The same steps for a masked model."""

    def objective(self) -> DiffusionObjective:
        return DiffusionObjective(self.config.sft, self.encoder.masked.mask_id, self.config.seed)

    def scores(self, max_new_tokens: int | None) -> DiffusionScores:
        decoding = max_new_tokens and Decoding(max_new_tokens=max_new_tokens)
        answerer = MaskedAnswerer(decoding, self.encoder.masked) if decoding else None
        return DiffusionScores(self.encoder.masked.mask_id, answerer)

    @cached_property
    def encoder(self) -> DiffusionEncoder:
        return DiffusionEncoder.of(self.config, self.source)

    def check_model(self) -> None:
        super().check_model()
        if self.config.sft.router_loss_weight:
            raise InputError(_NO_ROUTER)
        if self.config.sft.new_tokens:
            raise InputError("sft.new_tokens: a diffusion model takes none")
        if own := sorted(self.source.image_settings):
            raise InputError(f"model.{own[0]} does not apply to a {self.source.model_type} model")

    def preview(self, example: Example) -> list[tuple[str, bool]]:
        return self.encoder.masked.preview(example)

    def answerer(self, data: Data, decoding: Decoding) -> MaskedAnswerer:
        return MaskedAnswerer.of(self.encoder.masked, data, decoding)
