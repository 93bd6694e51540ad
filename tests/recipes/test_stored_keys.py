"""Each recipe's tables and models keep the keys that the first release gave them."""

from dataclasses import replace

import pytest

from tests.soak import subjects
from tests.support.runs import fill, prepared
from vlmcore.hashing import digest
from vlmcore.steps.precompute import TableStep
from vlmcore.steps.train import Train

# Hashes of files that a test generates, or of a library's version. Only their names are pinned.
OF_FILES = {
    *("model.weights", "model.processing", "monet.processing", "monet.teacher"),
    *("rows", "chair_dpo.vocabulary"),
}
FIRST_RELEASE = {
    "elbo_kto": "0afe3654224b 0d2ead04ef3c",
    "sft": "2081e582d5fe bd0121ca616c",
    "monet": "55278c7f1461 878b14fa88fe 8b8588882e09 a90d57d70254 e1bccafa4bdf",
    "chair_dpo": "02a58d4a6193 1367b3fdb4a4 3050598c2c19 3301aba86c0c 4644c88d6db5 6450c31c6e08",
}


@pytest.mark.parametrize("name", FIRST_RELEASE)
def test_the_keys_are_made_of_the_same_settings(name, tmp_path, llada, vlm):
    settings = getattr(subjects, name)(tmp_path, lambda own: llada if own == "llada" else vlm(own))
    settings["train"] |= {"group_by_image": False} if name == "sft" else {}
    recipe = replace(prepared(settings, "train.max_steps=1"), has_stand_ins=True)
    entries = []
    for step in recipe.steps:
        if isinstance(step, Train):
            entries.append(step.job().entry)
        elif isinstance(step, TableStep):
            entries += [job.table.entry for job in step.tables().values()]
            if step.name in ("detect", "sample", "score"):  # later rows are made from them
                fill(recipe, step.name)
    # The first release's table of Monet's answers had no forced or banned ones.
    entries = [entry for entry in entries if entry.description["name"] != "monet_answers"]
    described = [e.description | dict.fromkeys(OF_FILES & {*e.description}) for e in entries]
    assert sorted({digest(own)[:12] for own in described}) == FIRST_RELEASE[name].split()
