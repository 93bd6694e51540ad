"""CHAIR-DPO: find each image's objects, sample answers, and prefer the one that invents least."""

from prefect import flow

from tasks.evaluate import evaluate
from tasks.precompute import precompute
from tasks.prepare import prepare
from tasks.run import Run
from tasks.score import score
from tasks.train import train
from vlmcore.config.chair_dpo import ChairDpoConfig


def graph(run: Run) -> None:
    prepare(run)
    precompute(run, "detect")
    precompute(run, "sample")
    score(run)
    precompute(run, "reference")
    train(run, "train")
    evaluate(run)


@flow(name="chair_dpo", persist_result=False)
def start(config: ChairDpoConfig, until: str | None = None) -> str:
    with Run.start(config, until) as run:
        graph(run)
    return run.record.run
