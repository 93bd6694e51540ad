"""A nightly run that a model of two layers learns in a second: each word has its letter."""

from tests.support.any_model import exported
from tests.support.runs import carry_out, write_rows
from vlmcore.store.champions import Champions
from vlmcore.store.root import Store

WORDS = "ABCDEFGH"


def word_rows(words, numbers, shift=0):
    """`shift` gives each word another's letter."""
    return [
        {"question": f"{n} {word}", "answer": WORDS[(WORDS.index(word) + shift) % 8].lower() * 2}
        for word in words
        for n in numbers
    ]


def write_base(folder, model):
    """One that ends its answers, as a random model does only after a thousand tokens."""
    nights = Nights(folder, model, when="never")
    nights.settings["data"].pop("eval")
    rows = [row | {"answer": "no"} for row in word_rows(WORDS, range(4))]
    write_rows(folder / "inbox/no.jsonl", rows)
    return exported(carry_out(nights.settings, "train.max_steps=20"), folder / "base")


class Nights:
    def __init__(self, folder, model, held_out=WORDS, **promote):
        self.folder, self.store = folder, Store(folder / "store")
        self.settings = {
            "recipe": "sft",
            "name": "nightly",
            "model": {"path": str(model), "dtype": "float32"},
            "data": {"train": str(folder / "inbox"), "eval": str(folder / "test.jsonl")},
            "store": {"path": str(self.store.root)},
            "train": {"global_batch": 8, "learning_rate": 2e-3, "max_steps": 100},
            "compute": {"loader_workers": 0},
            "sft": {"max_new_tokens": 3},
            "promote": promote,
        }
        write_rows(folder / "test.jsonl", word_rows(held_out, range(80, 88)))

    def add(self, name, words, numbers=range(10, 26), shift=0):
        write_rows(self.folder / f"inbox/{name}.jsonl", word_rows(words, numbers, shift))

    def run(self, *overrides):
        return carry_out(self.settings, *overrides).record

    def night(self, words, *overrides):
        self.add(words, words)
        return self.run(*overrides)

    @property
    def title(self):
        return Champions(self.store).read("nightly")

    @property
    def champion(self):
        return self.title.champion and self.title.champion.run
