"""Supervised fine-tuning, with the held-out rows scored before and after."""

from prefect import flow

from tasks.evaluate import evaluate
from tasks.prepare import prepare
from tasks.run import Run
from tasks.train import train
from vlmcore.config.sft import SftConfig


def graph(run: Run) -> None:
    prepare(run)
    train(run, "train")
    evaluate(run)


@flow(name="sft", persist_result=False)
def start(config: SftConfig, until: str | None = None) -> str:
    with Run.start(config, until) as run:
        graph(run)
    return run.record.run
