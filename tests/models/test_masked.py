import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForMaskedLM

from tests.support.models import edit_weights, write_masked
from tests.support.shared import shared
from vlmcore.config.run import ModelSettings
from vlmcore.errors import InputError
from vlmcore.models.export.folder import export
from vlmcore.models.families.llada import Llada
from vlmcore.models.families.registry import family_of
from vlmcore.models.masked import MaskedPack
from vlmcore.models.source import Source, resolve_model
from vlmcore.store.root import Store


def load(folder, dtype="float32"):
    source = Source(folder=folder)
    return family_of(source).load(source, dtype)


def random_pack(lengths):
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(4, 300, (sum(lengths),), generator=generator)
    masked = torch.randperm(len(ids), generator=generator)[: len(ids) // 2].sort().values
    return MaskedPack(ids.index_fill(0, masked, 3), lengths, masked, ids[masked])


def row_by_row(stock, pack, bidirectional_mask=False):
    logits = []
    for row in pack.input_ids.to(stock.device).split(pack.lengths):
        mask = row.new_ones(1, 1, len(row), len(row)).bool() if bidirectional_mask else None
        logits.append(stock(input_ids=row[None], attention_mask=mask).logits[0])
    return torch.cat(logits).float().log_softmax(-1)[pack.masked, pack.targets]


@pytest.mark.parametrize(
    "kind", ["modernbert", "llada", "bert", "roberta", "distilbert", "albert", "esm", "deberta-v2"]
)
def test_a_pack_equals_the_stock_model_row_by_row(tmp_path, llada, kind):
    """The rows are longer than ModernBERT's window. ESM adds a bias after its output layer."""
    folder = llada if kind == "llada" else write_masked(tmp_path, kind)
    source, pack = Source(folder=folder), random_pack([23, 5, 14])
    model = load(folder).requires_grad_()
    stock = family_of(source).read_network(source, "float32").eval()
    found, expected = model.log_probs(pack), row_by_row(stock, pack, kind == "llada")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    found.sum().backward()
    expected.sum().backward()
    gradients = {name: weight.grad for name, weight in model.network.named_parameters()}
    wanted = {name: weight.grad for name, weight in stock.named_parameters()}
    torch.testing.assert_close(gradients, wanted, atol=2e-3, rtol=1e-3)
    assert model.padded == (kind not in ("modernbert", "llada"))
    assert model.logits(pack).shape == (21, 331)


def test_llada_gives_the_published_outputs():
    expected = json.loads(shared("reference/tiny-llada-outputs.json").read_text())
    ids = torch.tensor(expected["input_ids"])
    pack = MaskedPack(ids, [len(ids)], torch.arange(len(ids)), torch.full_like(ids, 7))
    model = load(shared("reference/tiny-llada"))
    assert model.log_probs(pack).tolist() == pytest.approx(
        expected["log_prob_of_token_7"], abs=1e-4
    )
    assert model.logits(pack).argmax(-1).tolist() == expected["argmax"]


def test_llada_8b_has_its_published_size():
    skeleton = Llada.skeleton(Source(folder=shared("data/model-configs/LLaDA-8B-Instruct")))
    assert round(sum(weight.numel() for weight in skeleton.parameters()) / 1e9, 2) == 8.02


def test_llada_is_exported_under_its_own_names_and_config(tmp_path, llada):
    export(Source(folder=llada), tmp_path / "out")
    written, original = (load_file(f / "model.safetensors") for f in (tmp_path / "out", llada))
    torch.testing.assert_close(written, original, atol=0, rtol=0)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config == json.loads((llada / "config.json").read_text()) | {"torch_dtype": "float32"}
    assert (tmp_path / "out/chat_template.jinja").exists()


def test_export_spares_the_source_and_other_files(tmp_path, modernbert):
    (tmp_path / "mine.txt").write_text("")
    for destination, message in ((modernbert / "out", "model's own folder"), (tmp_path, "exists")):
        with pytest.raises(InputError, match=message):
            export(Source(folder=modernbert), destination)
    export(Source(folder=modernbert), tmp_path / "out", "bfloat16")
    assert AutoModelForMaskedLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


def test_missing_weights_are_not_filled_at_random(tmp_path):
    edit_weights(write_masked(tmp_path, "modernbert"), lambda w: w.pop("head.dense.weight"))
    with pytest.raises(InputError, match=r"lacks 1 weights, such as head\.dense\.weight"):
        load(tmp_path)


def test_remote_code_runs_only_when_trusted(tmp_path):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForMaskedLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="trust_remote_code"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no config.json"),
        ({"config.json": "{}"}, "has no weights"),
        ({"config.json": '{"model_type": "vit"}', "model.safetensors": ""}, "of type 'vit'"),
    ],
)
def test_a_folder_that_cannot_be_trained_says_why(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        family_of(resolve_model(ModelSettings(path=tmp_path), Store(tmp_path / "store")))
