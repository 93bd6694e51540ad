"""Settings of the `monet` recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    create_model,
    model_validator,
)

from vlmcore.config.evaluation import Scoring
from vlmcore.config.fields import PathOrHubName, Section
from vlmcore.config.keys import Effect, Indirect, Inert, Keyed
from vlmcore.config.methods import Grpo, GrpoTrain
from vlmcore.config.run import NEEDS_HELD_OUT
from vlmcore.config.train import RESOLVED, Lora, Scale, TrainSettings, Usual
from vlmcore.config.vision import Match, VisionConfig

EPOCHS = {"stage1": 4, "stage2": 2, "stage3": 2}
VLPO = "vlpo"
_EMPHASIS = {"stage1": 2.0, "stage2": 4.0, "stage3": 4.0}

Share = Annotated[float, Field(ge=0, le=1)]
Budget = tuple[PositiveInt, PositiveInt]


class StageTrain(TrainSettings):
    """One stage's batch, length of training and optimizer."""

    figures = ("loss", "ce", "observation_accuracy")
    usual = Usual(batch=128)


class MonetTrain(StageTrain):
    """The batch, the length of training and the optimizer, for all three stages."""

    schedule: Literal["constant", "linear", "cosine"] = "linear"
    epochs: PositiveFloat | None = None
    """Passes over the rows in each stage. By default 4, 2 and 2, or as `max_steps` needs."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Only a stage's settings are complete, so `MonetConfig` checks those."""
        return self


def _optional_train_keys() -> Any:
    fields: dict[str, Any] = {}
    for name, field in TrainSettings.model_fields.items():
        kind: Any = field.rebuild_annotation()  # with its constraints
        fields[name] = (
            Annotated[kind | None, Effect.INDIRECT],
            Field(None, description=f"Replaces `train.{name}`."),
        )
    return create_model("TrainOverrides", __base__=Section, **fields)


_TrainOverrides: Any = _optional_train_keys()


class Stage(_TrainOverrides):
    """What differs in one stage."""

    lora: Lora | Literal[False] | None = None
    """Replaces all of `train.lora`. `false` trains this stage in full."""
    emphasis: Indirect[PositiveFloat | None] = None
    """The weight of an observation's tokens. By default 2 in stage 1, and 4 in the others."""
    model: Indirect[PathOrHubName | None] = None
    """A finished model that stands for this stage, which is then not trained."""


class ImageMask(Section):
    """How much of the question's images is hidden as stage 3 goes on."""

    schedule: Literal["uniform", "linear", "cosine"] = "uniform"
    """`uniform` draws each row's share. The others move it from `start` to `end`."""
    max: Share = 0.7
    """The largest share that `uniform` draws."""
    start: Share = 0.7
    """The curriculum's share at the first step."""
    end: Share = 0.0
    """The curriculum's share at the last step."""


class LastStage(Stage):
    """What differs in stage 3."""

    image_mask: Indirect[ImageMask | None] = None
    """Hides a share of the question images' tokens from the answer's text."""
    hide_question_images: Indirect[bool | Literal["strict"]] = False
    """Only latents see the question images. With `strict`, only their vectors pass that on."""


class Vlpo(Grpo, _TrainOverrides):
    """Reinforcement learning after stage 3."""

    learning_rate: PositiveFloat | None = None
    """By default as in `grpo`, whatever `train.learning_rate` is."""
    global_batch: PositiveInt | None = None
    """Prompts in a step. By default as in `grpo`, whatever `train.global_batch` is."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_ratio: Share = 0.0
    lora: Lora | Literal[False] | None = None
    """Replaces all of `train.lora`. `false` trains this stage in full."""
    max_accuracy: Annotated[float, Field(gt=0, le=1)] | None = 0.6
    latent_size: Indirect[PositiveInt] = 10
    """The vectors in one latent block, here and in the model that this step makes."""
    sigma: Keyed[PositiveFloat] = 10.0
    """A latent's log-probability is minus its squared distance over twice this squared."""


class ImageTokens(Section):
    """How many tokens a row's images may take in each step."""

    stage1: Budget = (2000, 1280)
    """The budget of a row and of one image, in stage 1."""
    teacher_reps: Budget = (2000, 1280)
    """The same for stage 2's teacher."""
    stage2: Budget = (1500, 1280)
    """The same for stage 2."""
    teacher_latents: Budget = (1000, 500)
    """The same for stage 3's teacher."""
    stage3: Budget = (2000, 2000)
    """The same for stage 3, evaluation and generation."""


class Monet(Section):
    """The latents, the teachers and the stages."""

    latent_size: Indirect[PositiveInt] = 8
    """The vectors in one latent block."""
    teacher: Inert[Literal["stored", "online"]] = "stored"
    """`online` stores no teacher states: each rank holds the frozen teacher instead."""
    alignment_weight: Indirect[NonNegativeFloat] = 2.0
    """The weight of alignment beside cross-entropy, in stages 2 and 3."""
    latent_weight: Indirect[NonNegativeFloat] = 2.0
    """Multiplies stage 2's alignment. With 0, stage 2 takes stage 3's gradient instead."""
    layers: Indirect[
        Literal["all", "last"] | Annotated[list[NonNegativeInt], Field(min_length=1)]
    ] = "all"
    """The hidden states that are aligned. In a list, 0 is the embedding output."""
    align_at: Indirect[Literal["observations", "latent_end", "latents"] | None] = None
    """The positions that stage 2 aligns. By default `observations`, where rows must have one."""
    cosine_axis: Indirect[Literal["hidden", "positions"]] = "hidden"
    """The axis of the cosine. The published code takes it over `positions`."""
    only_predict_observations: Keyed[bool] = False
    """Only an observation's tokens are targets."""
    predict_observation_tags: Keyed[bool] = False
    """The tags around an observation are targets too, so that answers read as they were trained."""
    allow_no_observation: Indirect[bool] = False
    """Keeps rows without an observation. It implies `align_at: latents` and no emphasis."""
    helper_images_visible: Indirect[bool] = False
    """Stage 2: all later tokens see a helper image, and not only its own latents."""
    hide_latents: Indirect[bool] = False
    """Stages 2 and 3, and generation: nothing after a block sees its latents."""
    hide_question_images: Indirect[bool] = False
    """Stage 2: only they themselves and the latents see the question images."""
    latents_see: Indirect[Literal["all", "own_image"]] = "all"
    """Stage 2: with `own_image`, latents see only their helper image and their block's latents."""
    observations_see: Indirect[
        Literal["all", "no_question_images", "question_text_and_latents"]
    ] = "all"
    """Stage 2: what an observation sees, besides itself."""
    image_tokens: Indirect[ImageTokens] = Field(default_factory=ImageTokens)
    image_budget: Indirect[Literal["shared", "clear_question"]] = "shared"
    """`clear_question`: before stage 3, the question gets 1,280 tokens and the helpers 800."""
    token_side: Indirect[PositiveInt | None] = None
    """The pixels a side that budgets count as one token. By default, the model's own."""
    match: Inert[Match | None] = None
    """As `evaluate.metric`, which overrides it, but the score is reported as `accuracy`."""
    max_new_tokens: Indirect[PositiveInt] = 512
    """The longest generated answer, its latents included."""
    stage1: Stage = Field(default_factory=Stage)
    stage2: Stage = Field(default_factory=Stage)
    stage3: LastStage = Field(default_factory=LastStage)
    vlpo: Indirect[Vlpo | None] = None
    """Reinforcement learning after stage 3. `{}` turns it on with the published settings."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        sizes = self.latent_size, (self.vlpo or self).latent_size
        if self.stage3.hide_question_images == "strict" and 1 in sizes:
            raise ValueError("stage3.hide_question_images: strict needs a latent_size of 2 or more")
        if self.allow_no_observation:
            clashes = {
                f"align_at: {self.align_at}": self.align_at not in (None, "latents"),
                "only_predict_observations": self.only_predict_observations,
                **{f"{s}.emphasis": self.stage(s).emphasis not in (None, 1) for s in EPOCHS},
            }
            for setting in (name for name, clash in clashes.items() if clash):
                raise ValueError(f"allow_no_observation rules out {setting}")
        return self

    @property
    def aligned(self) -> str:
        return self.align_at or ("latents" if self.allow_no_observation else "observations")

    def stage(self, name: str) -> Stage:
        return getattr(self, name)

    def emphasis(self, stage: str) -> float:
        return self.stage(stage).emphasis or (
            1.0 if self.allow_no_observation else _EMPHASIS[stage]
        )


class MonetConfig(VisionConfig):
    """Monet's stages, which teach a model to reason in latent visual space."""

    recipe: Literal["monet"] = "monet"
    train: MonetTrain = Field(default_factory=MonetTrain)
    monet: Monet = Field(default_factory=Monet)
    evaluate: Scoring = Field(default_factory=Scoring)

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        for stage in self.stages:
            try:
                settings = self.stage_settings(stage)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"train, with monet.{stage}: {problem}") from None
            if settings.eval_every and not self.data.holds_out:
                raise ValueError(f"monet.{stage}.{NEEDS_HELD_OUT}")
        return self

    @property
    def stages(self) -> tuple[str, ...]:
        return (*EPOCHS, *[VLPO] * bool(self.monet.vlpo))

    def resolved(self, scale: Scale) -> Self:
        stages = {}
        for name in self.stages:
            own = self.stage_settings(name).resolved(scale).model_dump(include=set(RESOLVED))
            stages[name] = self.monet.stage(name).model_copy(update=own)
        return self.model_copy(update={"monet": self.monet.model_copy(update=stages)})

    @property
    def own_functions(self) -> dict[str, tuple[str, str]]:
        vlpo = self.monet.vlpo
        return super().own_functions | (vlpo.own_functions("monet.vlpo") if vlpo else {})

    def generation_settings(self) -> dict[str, Any]:
        """Of the supervised stages. `vlpo`'s model records its own `latent_size`."""
        names = dict.fromkeys(("latent_size", "hide_latents", "token_side"), True)
        own = self.monet.model_dump(mode="json", include={**names, "image_tokens": {"stage3"}})
        if hiding := self.monet.stage3.hide_question_images:
            own["stage3"] = {"hide_question_images": hiding}
        return {"monet": own}

    def stage_settings(self, stage: str) -> TrainSettings:
        """`train`, with the keys that the stage replaces."""
        own = self.monet.stage(stage).model_dump(
            include=set(TrainSettings.model_fields), exclude_none=True
        )
        settings = self.train.model_dump() | (
            {"warmup_steps": None} if "warmup_ratio" in own else {}
        )
        if stage == VLPO:
            settings |= {"learning_rate": None, "global_batch": None}
        settings |= own
        settings["lora"] = settings["lora"] or None
        if settings["epochs"] is None and settings["max_steps"] is None:
            settings["epochs"] = EPOCHS.get(stage, 1)
        if stage != VLPO:
            return StageTrain.model_validate(settings)
        if settings["keep_best"] and "keep_best" not in own:  # it has no supervised figures
            settings["keep_best"] = GrpoTrain.figures[0]
        return GrpoTrain.model_validate(settings)
