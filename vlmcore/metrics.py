"""Every metric that a run reports: which way is better, and what two values must share."""

import re
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Metric:
    """How two runs' values of it may be compared."""

    best: Literal["lowest", "highest"] | None  # None: it describes a run, and does not judge it
    judged_by: tuple[str, ...] = ()  # the settings that define it, without their section
    of_rows: bool = True  # whether it is a score on particular rows


FORM_METRICS = ("has_boxed",)  # which need no reference
ANSWER_METRICS = (
    *("correct", "fields", "exact", "boxed", "numeric", "contains", "relaxed", "anls", "vqa"),
    *("yes_no", "choice", "iou", "rouge_l", "chrf", "cer", *FORM_METRICS),
)
OWN_METRIC = "score"  # what a user's function is reported as
_OF_ANOTHER_ANSWER = re.compile("_(swapped|forced|banned)$")  # than the model's own
_LOSS = ("recipe", "loss_average", "tokenizer")
_ANSWER = ("match",)
_OBJECTS = ("vocabulary", "objects", "detector", "detector_revision", "detector_threshold")
_TEACHER = ("teacher", "top_k", "temperature", "answers")
_HEADLINE = ("recipe", "generate", "metric", "reward", *_ANSWER, *_OBJECTS)

METRICS = {
    **dict.fromkeys(("loss", "ce", "xe", "xe_loss", "dpo_loss"), Metric("lowest", _LOSS)),
    **dict.fromkeys(("router_loss", "alignment", "alignment_by_layer"), Metric("lowest")),
    **dict.fromkeys(("token_accuracy", "observation_accuracy"), Metric("highest", ("tokenizer",))),
    "accuracy": Metric("highest", _ANSWER),
    **dict.fromkeys((*ANSWER_METRICS, "precision", "f1"), Metric("highest")),
    "judge": Metric("highest", ("model", "rubric")),
    "cer": Metric("lowest"),
    OWN_METRIC: Metric("highest", ("metric", "reward")),
    **dict.fromkeys(("gain", "gain_low", "gain_high"), Metric("highest", _HEADLINE)),
    **dict.fromkeys(("cut_share", "unparsed_share", "ungraded_share"), Metric("lowest")),
    "yes_share": Metric(None),
    # Distillation
    "kl": Metric("lowest", _TEACHER),
    "top_token_agreement": Metric("highest", _TEACHER),
    "retain_kl": Metric(None),
    "top_k_mass": Metric(None),
    # Monet
    **dict.fromkeys(("latent_share", "changed_by_swap", "start_probability"), Metric(None)),
    # ELBO-KTO
    **dict.fromkeys(("auc", "margin_desirable"), Metric("highest")),
    "margin_undesirable": Metric("lowest"),
    **dict.fromkeys(("margin_abs", "beta_margin_abs", "z0", "completion_length"), Metric(None)),
    **dict.fromkeys(("s_abs", "s_above_6", "s_above_8"), Metric(None)),
    # DPO and CHAIR-DPO
    **dict.fromkeys(("chair_s", "chair_i", "chair_i_mean"), Metric("lowest", _OBJECTS)),
    **dict.fromkeys(("recall", "recall_mean"), Metric("highest", _OBJECTS)),
    **dict.fromkeys(("reward_accuracy", "reward_margin", "reward_chosen"), Metric("highest")),
    **dict.fromkeys(("preference_accuracy", "chosen_log_prob"), Metric("highest")),
    "reward_rejected": Metric("lowest"),
    **dict.fromkeys(("answer_words", "tie_share", "score_chosen", "score_rejected"), Metric(None)),
    **dict.fromkeys(("chair_i_chosen", "chair_i_rejected"), Metric(None)),
    **dict.fromkeys(("recall_chosen", "recall_rejected"), Metric(None)),
    # GRPO and VLPO
    "reward": Metric("highest", ("reward", "reward_weights")),
    **dict.fromkeys(("policy_loss", "clipped_share", "ratio_gap", "entropy"), Metric(None)),
    **dict.fromkeys(("answer_tokens", "idle_share"), Metric(None)),
    # The training loop, and counts of rows
    "tokens_per_second": Metric("highest", of_rows=False),
    **dict.fromkeys(("peak_memory_gib", "skipped_steps"), Metric("lowest", of_rows=False)),
    **dict.fromkeys(
        (
            *("grad_norm", "learning_rate", "target_tokens"),
            *("rows", "rows_computed", "rows_reused", "rows_kept", "rows_cut"),
        ),
        Metric(None, of_rows=False),
    ),
}


def declared(name: str) -> Metric | None:
    """By a flat name, as in `eval/loss_before`, `stage2/alignment_by_layer/03` or `rows/kept`."""
    group, own, *_ = name.split("/")
    own, is_other = _OF_ANOTHER_ANSWER.subn("", own.removesuffix("_before"))
    found = METRICS.get("rows" if group == "rows" else own)
    return replace(found, best=None) if found and is_other else found
