"""Files for llama.cpp and Ollama, made by llama.cpp's own converter and quantiser."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vlmcore.config.promotion import GgufType
from vlmcore.data.rows import Turn
from vlmcore.errors import InputError, RunError
from vlmcore.models.processing.text import TextProcessing
from vlmcore.models.source import read_json

MODEL, PROJECTOR = "model.gguf", "mmproj.gguf"
FOLDER_VARIABLE = "LLAMA_CPP"
_CONVERTER, _QUANTISER, SERVER = "convert_hf_to_gguf.py", "llama-quantize", "llama-server"
_CONVERTED = ("f32", "f16", "bf16", "q8_0")  # the others need the quantiser
_HOW_TO_GET = (
    f"Clone https://github.com/ggml-org/llama.cpp and set {FOLDER_VARIABLE} to that folder. Build "
    "it, or put its programs on PATH, as `conda install -c conda-forge llama.cpp` does."
)


def tool(name: str) -> str:
    root = os.environ.get(FOLDER_VARIABLE)
    inside = (Path(root, own, name) for own in ("", "bin", "build/bin")) if root else ()
    if found := next(filter(Path.is_file, inside), None) or shutil.which(name):
        return str(found)
    raise InputError(f"a GGUF export needs llama.cpp's {name}. {_HOW_TO_GET}")


def require_tools(kind: GgufType, serves: bool) -> None:
    for name in (_CONVERTER, *[_QUANTISER] * (kind not in _CONVERTED), *[SERVER] * serves):
        tool(name)


def write_gguf(stock: Path, folder: Path, kind: GgufType, processing: TextProcessing) -> None:
    """`stock` is a transformers folder, which this changes."""
    _end_as_scored(stock, processing)
    first = folder / (MODEL if kind in _CONVERTED else "whole.gguf")
    _convert(stock, first, kind if kind in _CONVERTED else "f32")
    if kind not in _CONVERTED:
        _run([tool(_QUANTISER), str(first), str(folder / MODEL), kind.upper()])
        first.unlink()
    if processing.takes_images:
        _see_as_scored(stock)
        _convert(stock, folder / PROJECTOR, "f32" if kind == "f32" else "f16", "--mmproj")
    (folder / "Modelfile").write_text(modelfile(processing), "utf-8")


def server_arguments(folder: Path, name: str, processing: TextProcessing) -> list[str]:
    """What `llama-server` needs in order to answer as the run did."""
    found = ["--model", str(folder / MODEL), "--alias", name, "--jinja", "--temp", "0"]
    if not processing.takes_images:
        return found
    found += ["--mmproj", str(folder / PROJECTOR)]
    images: Any = processing.processor.image_processor  # type: ignore[attr-defined]
    if getattr(images, "merge_size", None):  # Qwen's bounds are areas, and are not in the file
        for flag, edge in (("min", "shortest_edge"), ("max", "longest_edge")):
            tokens = max(1, images.size[edge] // processing.token_side**2)
            found += [f"--image-{flag}-tokens", str(tokens)]
    return found


def modelfile(processing: TextProcessing) -> str:
    """Ollama reads no Jinja. Its template has the texts that the model's puts around turns."""
    chat, tokenizer = processing.format.chat, processing.tokenizer

    def around(*roles: Any) -> list[str]:
        text = chat.render([Turn(role, ("\ue000",)) for role in roles], generation_prompt=True).text
        if tokenizer.bos_token and tokenizer.bos_token_id in tokenizer.encode("a")[:1]:
            text = text.removeprefix(tokenizer.bos_token)  # which the server adds itself
        return [
            f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}" for piece in text.split("\ue000")
        ]

    opening, after_user, after_answer, _ = around("user", "assistant", "user")
    asking = around("user")[-1]
    try:
        before_system, after_system, _ = around("system", "user")
        start = f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}"
        opening = f"{start}{{{{ else }}}}{opening}{{{{ end }}}}"
    except ValueError:  # its template takes no system turn
        pass
    is_last = "eq (len (slice $.Messages $i)) 1"
    template = (
        f"{opening}{{{{ range $i, $_ := .Messages }}}}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if {is_last} }}}}{asking}{{{{ else }}}}{after_user}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{after_answer}'
        "{{ end }}{{ end }}"
    )
    stops = tokenizer.convert_ids_to_tokens(list(processing.stop_ids))
    lines = [f"FROM ./{name}" for name in (MODEL, *[PROJECTOR] * processing.takes_images)]
    lines += [f'TEMPLATE """{template}"""', "PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    return "\n".join([*lines, *(f'PARAMETER stop "{stop}"' for stop in stops), ""])


def _end_as_scored(stock: Path, processing: TextProcessing) -> None:
    """llama.cpp stops at the tokenizer's end tokens, which need not be those of the template."""
    ends = dict.fromkeys([processing.format.end_id, *processing.stop_ids])
    tokens = processing.tokenizer.convert_ids_to_tokens([own for own in ends if own is not None])
    path = stock / "tokenizer_config.json"
    named = dict(zip(("eos_token", "eot_token", "eom_token"), tokens, strict=False))
    own = {"chat_template": processing.format.chat.template, **named}
    path.write_text(json.dumps(read_json(path) | own))


def _see_as_scored(stock: Path) -> None:
    """llama.cpp cuts an image into tiles, unless the edge that it is scaled to is 0."""
    for path in stock.glob("*processor_config.json"):
        config = read_json(path)
        if (images := config.get("image_processor", config)).get("do_image_splitting") is False:
            images["size"] = {"longest_edge": 0}
            path.write_text(json.dumps(config))


def _convert(stock: Path, out: Path, kind: str, *flags: str) -> None:
    script = Path(tool(_CONVERTER)).resolve()
    line = [
        sys.executable,
        str(script),
        str(stock),
        f"--outfile={out}",
        f"--outtype={kind}",
        *flags,
    ]
    _run(line, PYTHONPATH=str(script.parent))


def _run(line: Sequence[str], **environment: str) -> None:
    done = subprocess.run(line, env=os.environ | environment, capture_output=True, check=False)
    if done.returncode:
        last = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()[-1:]
        raise RunError(f"llama.cpp could not convert this model: {' '.join(last)[:500]}")
