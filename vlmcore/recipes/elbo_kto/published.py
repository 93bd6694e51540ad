"""Rows that already carry B_ref, as the published precompute script writes them."""

import math
from collections.abc import Mapping
from typing import Any

from vlmcore.data.prepare import Place
from vlmcore.errors import InputError, RowError
from vlmcore.kernels.masks import mask_positions

PAD_TO = 4096


def read_estimate(
    fields: Mapping[str, Any], draws: int, start: int, length: int, place: Place
) -> dict[str, Any]:
    """The row's B_ref, and the base and PRNG that give the very masks behind it."""
    try:
        estimates = {int(k): float(v) for k, v in fields["b_ref"].items() if v is not None}
        base = int(str(fields["seed"]))
        counts = [int(count) for count in fields["l_values"]][:draws]
        sums = [int(total) for total in fields["masked_idx_sums"]][:draws]
    except KeyError as error:
        raise RowError(f"it has B_ref but no {error.args[0]}") from None
    except (AttributeError, TypeError, ValueError):
        raise RowError("its B_ref, seed, l_values or masked_idx_sums is malformed") from None
    if draws not in estimates:
        raise InputError(
            f"{place.file.path} row {place.row}: elbo_kto.draws is {draws}, and the row has "
            f"B_ref for {', '.join(map(str, sorted(estimates)))} draws"
        )
    if not math.isfinite(estimates[draws]) or not 0 <= base < 2**64:
        raise RowError("its B_ref is not finite, or its seed is not an unsigned 64-bit number")
    for prng in ("torch_cpu", "torch_cuda"):
        masks = [start + mask_positions(base, draw, length, prng) for draw in range(1, draws + 1)]
        if [len(mask) for mask in masks] == counts and [mask.sum() for mask in masks] == sums:
            return {"base": base, "prng": prng, "given_b_ref": estimates[draws], "given_sums": sums}
    raise RowError(
        "its masks cannot be rebuilt, so its B_ref was computed with another tokenizer, "
        "template or text"
    )
