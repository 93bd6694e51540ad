"""The exact teacher against its top 32 tokens at equal steps, on open questions and real weights.

SmolLM2-360M samples the answers. Both students are then scored over the whole vocabulary.
"""

import time
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.runs import SMOLLM, trained, write_rows
from vlmcore.evaluation.promotion import Figures

_TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_FORMS = (
    *("Write a story about", "Write a poem about", "Tell a joke about", "Explain the history of"),
    *("Give advice on", "Describe", "Ask a question about", "List some facts on"),
    *("Write an advert for", "Argue against"),
)
_TOPICS = (
    "bread bees bridges chess clocks coffee comets deserts drums farms foxes glass harbours ink "
    "islands kites lamps maps markets mirrors owls paper pianos rain rivers salt ships snow tea "
    "trains violins wool"
)


def exact_teacher(folder: Path) -> dict[str, Any]:
    asked = ({"question": f"{form} {topic}."} for form, topic in product(_FORMS, _TOPICS.split()))
    rows = write_rows(folder / "rows.jsonl", asked)

    def run(top_k: int | str, model: str = SMOLLM, **train: Any) -> tuple[Any, float]:
        started, method = time.process_time(), {"answer_temperature": 1, "max_new_tokens": 32}
        recipe = trained(
            {"recipe": "distill", "model": {"path": model, "dtype": "bfloat16"}}
            | {"data": {"train": str(rows), "eval_share": 0.2}, "compute": {"loader_workers": 0}}
            | {"store": {"path": str(folder / "store")}, "train": {"global_batch": 4} | train}
            | {"distill": method | {"teacher": _TEACHER, "answers": "teacher", "top_k": top_k}}
        )
        return recipe, time.process_time() - started

    run(0, max_steps=1)  # so that neither pays for the teacher's answers
    found: dict[str, Any] = {}
    students = {}
    for top_k in (32, "all"):
        students[top_k], seconds = run(top_k, epochs=1, learning_rate=5e-5)
        table = students[top_k].step("teacher").job().table.entry.folder
        size = sum(path.stat().st_size for path in table.rglob("*") if path.is_file())
        last = students[top_k].step("train").job().curves.read()[-1]
        found[f"top {top_k}"] = {"cpu seconds": seconds, "table MB": size / 1e6}
        found[f"top {top_k}"] |= {"steps": last["step"], "mass": last["train"]["top_k_mass"]}
    # A run that starts from the first student has its exact divergence as the figure before.
    again = run("all", str(students[32].step("train").job().model_folder), max_steps=1)[0]
    exact = students["all"].step("evaluate")
    trials = {"top 32": again.step("evaluate").trials()["before"], "all": exact.trials()["after"]}
    scores = exact.evaluator().judge(trials, [*trials]).scores
    found["untrained kl"] = exact.results().metrics["kl_before"]
    return found | {"held-out kl, top 32 and then all": Figures.of(scores).model_dump()}
