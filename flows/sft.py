"""Supervised fine-tuning, with the held-out rows scored before and after."""

from flows.launch import recipe_flow
from tasks.evaluate import evaluate
from tasks.prepare import prepare
from tasks.run import Run
from tasks.train import train


def graph(run: Run) -> None:
    prepare(run)
    train(run, "train")
    evaluate(run)


start = recipe_flow("sft", graph)
