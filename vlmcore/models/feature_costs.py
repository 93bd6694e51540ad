"""Whether storing image features pays: the operations that it saves, against the bytes it moves."""

from functools import lru_cache

from vlmcore.data.examples import Examples
from vlmcore.data.splitting import image_digests
from vlmcore.models.families.registry import STAGED
from vlmcore.models.sizes import NUMBER_BYTES
from vlmcore.models.source import Source
from vlmcore.models.staged import StagedVisionModel

_DISK_RATE = 1e9  # bytes a second, which all of a run's devices share
_FEWEST_READS = 1.5  # of an image, on average. For fewer, the gain is not worth the disk's space.


def reads_of_an_image(rows: Examples, passes: float) -> float:
    digests, _ = image_digests(rows)
    return passes * len(digests) / max(1, len(digests.unique()))


def features_pay(source: Source, dtype: str, reads: float, flops: float) -> bool:
    """The first read runs the tower and writes. Each later one reads in place of the tower."""
    if reads < _FEWEST_READS:
        return False
    operations, numbers = _of_an_image_token(source.model_dump_json())
    return (reads - 1) * operations * _DISK_RATE >= reads * numbers * NUMBER_BYTES[dtype] * flops


@lru_cache(maxsize=16)
def _of_an_image_token(source_json: str) -> tuple[int, int]:
    """The operations in the tower's weights, and the numbers in what it gives."""
    source = Source.model_validate_json(source_json)
    model = STAGED[source.model_type].skeleton(source)
    assert isinstance(model, StagedVisionModel)
    uses = {"vision_tower": model.patches_a_token, "projector": 1}
    named, config = model.network.named_parameters(), model.network.config
    operations = sum(2 * x.numel() * uses.get(model.part_of(name), 0) for name, x in named)
    deepstack = getattr(config.vision_config, "deepstack_visual_indexes", ())
    return operations, (1 + len(deepstack)) * config.get_text_config().hidden_size
