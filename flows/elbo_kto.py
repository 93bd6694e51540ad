"""ELBO-KTO: the reference model's bounds, then training on the margin over them."""

from prefect import flow

from tasks.evaluate import evaluate
from tasks.precompute import precompute
from tasks.prepare import prepare
from tasks.run import Run
from tasks.train import train
from vlmcore.config.elbo_kto import ElboKtoConfig


def graph(run: Run) -> None:
    prepare(run)
    precompute(run, "bref")
    train(run, "train")
    evaluate(run)


@flow(name="elbo_kto", persist_result=False)
def start(config: ElboKtoConfig, until: str | None = None) -> str:
    with Run.start(config, until) as run:
        graph(run)
    return run.record.run
