"""ELBO-KTO: the reference model's bounds, then training on the margin over them."""

from flows.launch import recipe_flow
from tasks.evaluate import evaluate
from tasks.precompute import precompute
from tasks.prepare import prepare
from tasks.run import Run
from tasks.train import train


def graph(run: Run) -> None:
    prepare(run)
    precompute(run, "bref")
    train(run, "train")
    evaluate(run)


start = recipe_flow("elbo_kto", graph)
