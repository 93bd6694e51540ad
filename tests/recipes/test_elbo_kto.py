import json

import pytest
import torch

from tests.models.test_masked import load
from tests.support.models import write_masked
from tests.support.runs import (
    carry_out,
    fill,
    kto_rows,
    kto_settings,
    prepared,
    trainer,
    write_rows,
)
from tests.support.shared import shared
from vlmcore.errors import DamagedError, InputError, RunError
from vlmcore.kernels.kto import kto_loss
from vlmcore.kernels.masks import mask_positions, published_base
from vlmcore.models.families.registry import family_of
from vlmcore.models.masked import MaskedPack
from vlmcore.steps.masked.answerer import unmask
from vlmcore.steps.recipe import Request


def plain_draws(stock, example, draws, mask_id=3):
    """One pass for each draw, with all the logits."""
    ids = torch.tensor(example["input_ids"])
    ids = torch.cat([ids, ids[-1].repeat(example["tokens"] - len(ids))])
    length, b = example["completion_length"], []
    for draw in range(1, draws + 1):
        positions = mask_positions(example["base"], draw, length, example["prng"])
        masked = example["start"] + torch.from_numpy(positions)
        everything = torch.ones(1, 1, len(ids), len(ids), dtype=torch.bool)
        logits = stock(
            input_ids=ids.index_fill(0, masked, mask_id)[None], attention_mask=everything
        )
        b.append(length * logits.logits[0].log_softmax(-1)[masked, ids[masked]].mean())
    return torch.stack(b)


def stock_model(recipe):
    return family_of(recipe.source).read_network(recipe.source, "float32")


def only_example(tmp_path, model, row, *overrides):
    recipe = prepared(kto_settings(tmp_path, model, [row | {"label": 1}]), *overrides)
    return recipe, recipe.prepared["train"].examples[0]


def test_the_sequence_is_prompt_completion_and_one_end_token(tmp_path, modernbert, llada):
    row = {"prompt": "a [MASK]", "completion": "b [SEP]"}
    recipe, example = only_example(tmp_path, modernbert, row)
    runs = [("[CLS]User:\na [MASK]\nAssistant:\n", False), ("b [SEP]", True), ("[SEP]", False)]
    assert recipe.preview(example) == runs
    assert [token for token in example["input_ids"] if token < 4] == [1, 2]
    recipe, example = only_example(tmp_path, llada, row)  # its end token has id 0, and pads too
    assert example["input_ids"][-1] == 0
    assert example["tokens"] == example["start"] + example["completion_length"] + 1


def test_the_row_key_and_mask_base_are_pinned(tmp_path, llada):
    _, example = only_example(tmp_path, llada, {"prompt": "?", "completion": "!"})
    assert example["base"] == 1608585845360571372
    assert example["key"] == "459ce715741ba640d41ebd99fdcc8df7"


def test_an_overlong_row_is_cut_only_where_a_target_remains(tmp_path, llada):
    rows = [{"prompt": "a", "completion": "! " * 99}, {"prompt": "! " * 99, "completion": "a"}]
    settings = kto_settings(tmp_path, llada, [row | {"label": 1} for row in rows])
    found = prepared(settings, "data.max_length=40", "data.max_rejected=1").prepared["train"]
    assert found.manifest["cut"] == 1 and found.examples.column("tokens").tolist() == [40]
    assert "leaves no room" in next(found.rejected())["reason"]


def test_the_models_own_limit_applies(tmp_path, bert):
    _, example = only_example(tmp_path, bert, {"prompt": "a", "completion": "! " * 999})
    assert example["tokens"] == 512


@pytest.mark.parametrize("pad_to", ["null", "64"])
def test_stored_bounds_equal_a_plain_pass_for_each_draw(tmp_path, llada, pad_to):
    recipe = prepared(kto_settings(tmp_path, llada, kto_rows(5)), f"elbo_kto.pad_to={pad_to}")
    fill(recipe, "bref", pack_tokens=150)
    job, stock = recipe.step("bref").tables()["bref"], stock_model(recipe)
    for example in job.examples:
        stored = job.table[example["key"]]["b"]
        assert stored == pytest.approx(plain_draws(stock, example, 2).tolist(), abs=1e-3)


@pytest.mark.parametrize("pack_tokens", [64, 4096])
def test_training_equals_a_plain_loop(tmp_path, llada, pack_tokens):
    changes = (f"compute.pack_tokens={pack_tokens}", "train.schedule=constant")
    outcome = carry_out(kto_settings(tmp_path, llada), *changes, "elbo_kto.lambda_desirable=1.5")
    job = outcome.recipe.step("train").job()
    policy, reference = stock_model(outcome.recipe), stock_model(outcome.recipe)
    groups = [
        {
            "params": [w for w in policy.parameters() if (w.ndim > 1) == decays],
            "weight_decay": decay,
        }
        for decays, decay in ((True, 0.01), (False, 0))
    ]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.9, 0.95))
    losses, norms = [], []
    for step in (1, 2, 3):
        rows = list(job.examples.select(job.schedule.rows_of(step)))
        margins = [
            (plain_draws(policy, r, 2) - plain_draws(reference, r, 2).detach()) for r in rows
        ]
        labels = torch.tensor([row["desirable"] for row in rows])
        loss, _ = kto_loss(torch.stack(margins).mean(1), labels, 0.1, 1.5)
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item())
        losses.append(loss.item())
        optimizer.step()
    assert outcome.curve("loss") == pytest.approx(losses, abs=1e-5)
    assert outcome.curve("grad_norm") == pytest.approx(norms, rel=1e-3)
    torch.testing.assert_close(
        outcome.weights(), dict(policy.named_parameters()), atol=5e-5, rtol=0
    )


BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.2}


@pytest.mark.parametrize(("kind", "more"), [("modernbert", {}), ("bert", {}), ("bart", BART)])
def test_dropout_is_off_so_the_first_margin_is_zero(tmp_path, kind, more):
    settings = kto_settings(tmp_path, write_masked(tmp_path / "model", kind, **more))
    margins = carry_out(settings, "compute.activation_checkpointing=true").curve("margin_abs")
    assert margins[0] < 1e-3 < margins[1]


def test_training_runs_no_reference_pass(tmp_path, llada):
    recipe = prepared(kto_settings(tmp_path, llada))
    fill(recipe, "bref")
    running, tokens = trainer(recipe), []

    def count(module, args, output):
        if isinstance(module, torch.nn.Embedding):
            tokens.append(args[0].numel())

    with torch.nn.modules.module.register_module_forward_hook(count):
        running.train()
    assert sum(tokens) == 2 * recipe.prepared["train"].manifest["tokens"]


def test_a_missing_reference_or_another_mask_is_an_error(tmp_path, llada):
    recipe = prepared(kto_settings(tmp_path, llada))
    with pytest.raises(DamagedError, match="no value"):
        trainer(recipe).train()
    job = recipe.step("bref").tables()["bref"]
    wrong = {"b": [0.0, 0.0], "l": [1, 1], "sums": [1, 1]}
    job.table.write(dict.fromkeys(job.missing(), wrong), job.computation.schema)
    with pytest.raises(DamagedError, match=r"train\.jsonl row \d+: draw \d is not the mask"):
        trainer(recipe).train()


def test_held_out_rows_are_scored_against_the_starting_model(tmp_path, llada):
    settings = kto_settings(tmp_path, llada)
    carry_out(settings)
    held_out = f"data.eval={write_rows(tmp_path / 'new.jsonl', kto_rows(7, seed=1))}"
    outcome = carry_out(settings, held_out)
    assert outcome.computed == {"bref": 7, "evaluate": 7} and not outcome.trained
    recipe = outcome.recipe
    trained = recipe.step("train").job().trained()
    policy, reference = family_of(trained).read_network(trained, "float32"), stock_model(recipe)
    rows = list(recipe.prepared["eval"].examples)
    margins = [(plain_draws(policy, r, 2) - plain_draws(reference, r, 2)).mean() for r in rows]
    _, expected = kto_loss(torch.stack(margins), torch.tensor([r["desirable"] for r in rows]), 0.1)
    found = recipe.step("evaluate").results().metrics
    assert 0 <= found.pop("auc") <= 1 and found["margin_abs"] > 0.01
    assert found == pytest.approx({name: expected[name] for name in found}, abs=1e-3)


def test_evaluation_in_training_equals_the_final_one(tmp_path, llada):
    held_out = f"data.eval={write_rows(tmp_path / 'eval.jsonl', kto_rows(7, seed=1))}"
    changes = (held_out, "train.eval_every=epoch", "train.epochs=2", "train.lora.r=2")
    recipe = carry_out(kto_settings(tmp_path, llada), *changes).recipe
    entries = [entry for entry in recipe.step("train").job().curves.read() if "eval" in entry]
    assert [entry["step"] for entry in entries] == [3, 6]
    assert entries[-1]["eval"] == pytest.approx(recipe.step("evaluate").results().metrics, abs=1e-4)


@pytest.mark.parametrize(("shares", "counts"), [((0.5, 1), (10, 10)), ((0.001, 0), (1, 0))])
def test_each_class_is_subsampled(tmp_path, llada, shares, counts):
    keep = f"elbo_kto.keep_desirable={shares[0]}", f"elbo_kto.keep_undesirable={shares[1]}"
    recipe = prepared(kto_settings(tmp_path, llada, kto_rows(30)), *keep)
    labels = recipe.step("train").job().examples.column("desirable")
    assert (labels.sum(), (~labels).sum()) == counts
    assert fill(recipe, "bref") == sum(counts)


def published_rows(recipe, rows):
    """`rows` with B_ref, as the published script would have written them."""
    job, stock = recipe.step("bref").tables()["bref"], stock_model(recipe)
    for index, (row, example) in enumerate(zip(rows, job.examples, strict=True)):
        b, length = plain_draws(stock, example, 2), example["completion_length"]
        masks = [mask_positions(example["base"], k, length, example["prng"]) for k in (1, 2)]
        yield row | {
            "seed": str(published_base(index)),
            "l_values": [len(mask) for mask in masks],
            "masked_idx_sums": [int((mask + example["start"]).sum()) for mask in masks],
            "B_ref": {"1": b[0].item(), "2": b.mean().item()},
        }


@pytest.mark.parametrize("prng", ["torch_cpu", "torch_cuda"])
def test_rows_with_b_ref_need_no_precompute(tmp_path, llada, prng):
    rows, pad = kto_rows(5), "elbo_kto.pad_to=64"
    plain = prepared(kto_settings(tmp_path, llada, rows), pad, f"elbo_kto.mask_prng={prng}")
    rows = list(published_rows(plain, rows))
    outcome = carry_out(kto_settings(tmp_path, llada, rows), pad)
    assert outcome.computed["bref"] == 0 and outcome.curve("margin_abs")[0] < 1e-3
    with pytest.raises(InputError, match=r"row 1: elbo_kto.draws is 3.* for 1, 2 draws"):
        prepared(kto_settings(tmp_path, llada, rows), "elbo_kto.draws=3")
    others = [row | {"B_ref": {"2": row["B_ref"]["2"] - 5}} for row in rows]
    with pytest.raises(RunError, match=r"row \d: the rows' B_ref is not this model's.* 5.00"):
        carry_out(kto_settings(tmp_path, llada, others), pad)
    rows[0]["prompt"] += " more"
    with pytest.raises(InputError, match="row 1: its masks cannot be rebuilt"):
        prepared(kto_settings(tmp_path, llada, rows))


@pytest.mark.slow
def test_the_published_b_ref_file_starts_at_a_margin_of_zero(tmp_path):
    rows = map(json.loads, shared("reference/tiny-llada-bref.jsonl").read_text().splitlines())
    settings = kto_settings(tmp_path, shared("reference/tiny-llada"), list(rows))
    outcome = carry_out(settings, "elbo_kto.draws=2", "train.global_batch=8")
    assert outcome.computed["bref"] == 0 and outcome.curve("margin_abs")[0] < 0.01
    assert outcome.recipe.prepared["train"].examples.column("tokens").tolist() == [4096] * 8


def test_generation_fills_blocks_left_to_right_and_the_surest_first(llada):
    model, seen = load(llada), []
    with model.network.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: seen.append(args[0][0].clone())
    ):
        answer = unmask(model, [9, 8], mask_id=3, end_id=0, length=8, block=4, steps=4)
    left = [((ids[2:6] == 3).sum().item(), (ids[6:10] == 3).sum().item()) for ids in seen]
    assert left == [(4, 4), (2, 4), (0, 4), (0, 2)] and 3 not in answer
    block = torch.arange(2, 6)
    logits = model.logits(MaskedPack(seen[0], [11], block, block)).index_fill(
        1, torch.tensor(3), -99
    )
    surest = block[logits.softmax(-1).amax(-1).topk(2).indices]
    assert set(surest.tolist()) == set((seen[0] != seen[1]).nonzero()[:, 0].tolist())


def test_generate_gives_text_without_control_tokens(tmp_path, modernbert):
    text = prepared(kto_settings(tmp_path, modernbert)).answer(Request("a cat", max_new_tokens=6))[
        "answer"
    ]
    assert text and "[MASK]" not in text
