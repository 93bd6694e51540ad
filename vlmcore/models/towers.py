"""Which models have the same vision tower, and so the same image features."""

from safetensors import safe_open

from vlmcore.models.families.registry import family_of
from vlmcore.models.loading.overlays import PEFT_PREFIX
from vlmcore.models.source import Source, recorded_base, weight_files
from vlmcore.store.root import Store


def tower_of(source: Source, store: Store) -> Source:
    """The base under the adapters, if they leave all that reads an image alone. Else `source`.

    Another tool's adapter may come with an image processor of its own, so it counts as a change.
    """
    family = family_of(source)
    for folder in source.overlays:
        if not recorded_base(folder):
            return source
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                names = file.keys()
            if {family.part_of(x.removeprefix(PEFT_PREFIX)) for x in names} - {"language_model"}:
                return source
    return source.model_copy(update={"overlays": [], "added_tokens": [], "chat": {}}).fingerprinted(
        store
    )
