"""A teacher's likeliest tokens, and a student's divergence from them (Hinton et al., 2015).

A distribution is kept as k tokens and one bucket for all the rest. Renormalising the k in place of
that bucket would teach the student that no other token ever occurs.
"""

import torch
from torch import Tensor

NOTHING = -1e4  # the log of an empty bucket. It is finite, also in float16.


def top_tokens(logits: Tensor, k: int, temperature: float) -> tuple[Tensor, Tensor]:
    """logits [targets, vocabulary] -> ids [targets, k], and log-probabilities [targets, k + 1]."""
    log_probs = (logits.float() / temperature).log_softmax(-1)
    ids = log_probs.topk(k).indices
    return ids, _with_bucket(log_probs, ids).clamp(min=NOTHING)


def divergence_terms(
    logits: Tensor,
    ids: Tensor,
    teacher: Tensor,
    targets: Tensor,
    temperature: float,
    reverse: bool = False,
) -> Tensor:
    """[targets, 4]: KL(teacher || student) over the k tokens and the bucket, the cross-entropy of
    `targets`, whether the two models' top tokens agree, and whether the student's is the target.

    `ids` and `teacher` are what `top_tokens` gave. `reverse` takes KL(student || teacher).
    """
    plain = logits.log_softmax(-1, torch.float32)
    tempered = plain if temperature == 1 else (plain / temperature).log_softmax(-1)
    teacher = teacher.float().log_softmax(-1)  # it may have been rounded for the store
    return _terms(plain, _kl(teacher, _with_bucket(tempered, ids), reverse), ids[:, 0], targets)


def exact_terms(
    logits: Tensor, teacher: Tensor, targets: Tensor, temperature: float, reverse: bool = False
) -> Tensor:
    """The same over the whole vocabulary, from the teacher's logits [targets, its vocabulary].

    A student's further logits are padding, to which the teacher gives nothing. So the reverse
    divergence, which would be infinite, is taken without them.
    """
    plain, size = logits.log_softmax(-1, torch.float32), teacher.shape[1]
    tempered = plain[:, :size] if reverse and size < plain.shape[1] else plain
    if temperature != 1 or tempered is not plain:
        tempered = (tempered / temperature).log_softmax(-1)
    taught = (teacher.float() / temperature).log_softmax(-1)
    return _terms(plain, _kl(taught, tempered[:, :size], reverse), teacher.argmax(-1), targets)


def _kl(teacher: Tensor, student: Tensor, reverse: bool) -> Tensor:
    first, second = (student, teacher) if reverse else (teacher, student)
    return (first.exp() * (first - second)).sum(-1)


def _terms(log_probs: Tensor, kl: Tensor, teachers_top: Tensor, targets: Tensor) -> Tensor:
    entropy, top = -log_probs.gather(1, targets[:, None])[:, 0], log_probs.argmax(-1)
    return torch.stack([kl, entropy, (top == teachers_top).float(), (top == targets).float()], 1)


def _with_bucket(log_probs: Tensor, ids: Tensor) -> Tensor:
    """The bucket is summed, since one minus the rest loses all its digits when it is small."""
    rest = log_probs.scatter(1, ids, NOTHING).logsumexp(-1, keepdim=True)
    return torch.cat([log_probs.gather(1, ids), rest], 1)
