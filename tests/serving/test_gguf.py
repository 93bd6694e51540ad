"""GGUF exports, by llama.cpp's real converter, quantiser and server."""

import os
import shlex
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from tests.support.cli import invoke
from tests.support.nights import Nights, write_base
from tests.support.runs import carry_out, write_rows
from tests.support.vision import SMOLVLM, picture
from vlmcore.config.server import Server
from vlmcore.models.export import gguf
from vlmflow.tasks.services.llama_server import llama_server

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("llama")]
INSTALLED = Path.home() / ".cache/vlmflow-ci/llama.cpp"
# It ends a turn on another token than the tokenizer's own.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<jupyter_text>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(autouse=True)
def llama_cpp(monkeypatch):
    if not (folder := os.environ.get("LLAMA_CPP") or (INSTALLED.exists() and str(INSTALLED))):
        pytest.skip("needs llama.cpp, which .ci/install-llama installs")
    monkeypatch.setenv("LLAMA_CPP", folder)
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The converter knows a tokenizer by what it makes of a text, so this has a published one."""
    folder, tokenizer = tmp_path_factory.mktemp("small"), AutoTokenizer.from_pretrained(SMOLVLM)
    tokenizer.chat_template = TEMPLATE
    shapes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    shapes |= {"num_attention_heads": 2, "vocab_size": len(tokenizer), "tie_word_embeddings": True}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(LlamaConfig(**shapes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return write_base(tmp_path_factory.mktemp("base"), folder)


def serving(folder):
    """By the command on its card."""
    [line] = (x for x in (folder / "README.md").read_text().splitlines() if "  llama-server" in x)
    words = [str(folder / x) if x.endswith(".gguf") else x for x in shlex.split(line)[1:]]
    return llama_server([gguf.tool(gguf.SERVER), *words, "--ctx-size", "2048"])


def prompt_tokens(address, *content):
    body = {"messages": [{"role": "user", "content": [*content]}], "max_tokens": 1}
    headers = {"Authorization": f"Bearer {Server(url=address, model='m').key}"}
    answer = httpx.post(f"{address}/chat/completions", json=body, headers=headers, trust_env=False)
    return answer.raise_for_status().json()["usage"]["prompt_tokens"]


def test_a_champion_is_served_as_it_was_scored(tmp_path, base):
    nights = Nights(tmp_path, base, "AB", export=str(tmp_path / "served"), gguf="q4_0")
    nights.settings["train"] |= {"learning_rate": 5e-3, "max_steps": 100}
    record, folder = (
        nights.night("AB", "model.system_prompt=Say it twice."),
        tmp_path / "served/gguf",
    )
    assert record.scoring.metrics["correct"] == 1 and (folder / "../config.json").exists()
    assert "by llama-server. On the held-out rows (16), correct is 1.000 against 1.000" in (
        (folder / "README.md").read_text()
    )
    modelfile = (folder / "Modelfile").read_text()
    assert "Say it twice." in modelfile and 'PARAMETER stop "<jupyter_text>"' in modelfile
    schema = tmp_path / "schema.json"
    schema.write_text('{"enum": ["left", "right"]}')
    with serving(folder) as address:
        assert invoke("generate", f"{address}#served", "90 B")["text"] == "bb"
        said = invoke("generate", f"{address}#served", "90 B", f"--schema={schema}")["text"]
        assert said in ('"left"', '"right"')
        [row] = (
            carry_out(nights.settings, "model.system_prompt=Say it twice.")
            .recipe.rows()["eval"]
            .select(slice(1))
        )
        assert (
            prompt_tokens(address, {"type": "text", "text": row["question"]})
            == row["prompt_length"]
        )


def test_an_image_that_the_run_did_not_split_is_not_split_by_the_server(tmp_path, vlm):
    from vlmcore.steps.server import _image

    picture(300, 200).save(tmp_path / "a.png")
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"image": "a.png", "question": "Hm?", "answer": "a"}]
    )
    settings = {"recipe": "sft", "data": {"train": str(rows)}, "train": {"max_steps": 1}}
    settings["model"] = {"path": str(vlm("idefics3")), "image_splitting": False}
    outcome = carry_out(settings)
    invoke("export", outcome.record.run, folder := tmp_path / "out", "--gguf", "F32")
    [row] = outcome.recipe.rows()["train"]
    with serving(folder) as address:
        count = prompt_tokens(address, _image(row["images"][0]), {"type": "text", "text": "Hm?"})
    assert row["prompt_length"] <= count <= row["prompt_length"] + 2  # of white space
    assert "FROM ./mmproj.gguf" in (folder / "Modelfile").read_text()


def test_a_missing_converter_is_named_before_anything_is_written(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    found = invoke("export", "--gguf", tiny("llama"), tmp_path / "out", status=2)
    assert "needs llama.cpp's convert_hf_to_gguf.py. Clone" in found["error"]
