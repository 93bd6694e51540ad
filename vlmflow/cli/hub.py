"""Pushing an export to the Hugging Face Hub."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from vlmcore.errors import InputError, RunError, VlmflowError, describe

_OF_AN_EXPORT = re.compile(r"(adapter_)?(config\.json|model[\w-]*\.safetensors(\.index\.json)?)")

log = logging.getLogger(__name__)


def open_repository(name: str, public: bool) -> str:
    """Before the export, so that a missing token costs no time. Returns its whole name."""
    with _explained(InputError, f"--push {name}", "Has `hf auth login` a token that may write?"):
        found = HfApi().create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = HfApi().model_info(found).private
    if not (is_private or public):  # the hub leaves one that exists as it is
        raise InputError(f"--push: {found} exists, and is public. Add --public to push there.")
    if is_private and public:
        log.warning("%s exists, and stays private until you change that on the hub", found)
    return found


def push(folder: Path, repository: str) -> str:
    """Returns its address. The files of an earlier export there are replaced."""
    advice = f"The export is whole: `hf upload {repository} {folder}` tries again."
    with _explained(RunError, f"{repository} did not take the model", advice):
        hub = HfApi()
        stale = list(filter(_OF_AN_EXPORT.fullmatch, hub.list_repo_files(repository)))
        hub.upload_folder(repo_id=repository, folder_path=folder, delete_patterns=stale)
    return f"{hub.endpoint}/{repository}"


@contextmanager
def _explained(kind: type[VlmflowError], what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors have no common base
        raise kind(f"{what}: {' '.join(describe(error).split())}. {advice}") from error
