"""CHAIR-DPO: find each image's objects, sample answers, and prefer the one that invents least."""

from flows.launch import recipe_flow
from tasks.evaluate import evaluate
from tasks.precompute import precompute
from tasks.prepare import prepare
from tasks.run import Run
from tasks.score import score
from tasks.train import train


def graph(run: Run) -> None:
    prepare(run)
    precompute(run, "detect")
    precompute(run, "sample")
    score(run)
    precompute(run, "reference")
    train(run, "train")
    evaluate(run)


start = recipe_flow("chair_dpo", graph)
