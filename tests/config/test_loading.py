import pytest

from vlmcore.config.loading import load_config
from vlmcore.config.train import Scale
from vlmcore.errors import InputError

MINIMAL = "recipe: elbo_kto\nmodel: {path: owner/model}\ndata:\n  train: rows/train.jsonl\n"


@pytest.fixture
def load(tmp_path):
    def load(more="", *overrides, text=MINIMAL, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes((text + more).encode(encoding))
        return load_config(tmp_path / "run.yaml", overrides)

    return load


def test_defaults_are_the_published_ones(load):
    config = load("train: {epochs: 2}")
    train, method = config.train.resolved(Scale(rows=10**4, width=4096)), config.elbo_kto
    assert (train.learning_rate, train.betas, train.global_batch) == (1e-6, (0.9, 0.95), 8)
    assert (train.schedule, train.warmup_ratio, train.weight_decay) == ("cosine", 0.03, 0.01)
    assert (method.draws, method.beta, method.baseline) == (8, 0.1, "global_mean")


def test_paths_start_at_the_file_and_in_overrides_at_the_working_folder(
    load, tmp_path, monkeypatch
):
    (tmp_path / "elsewhere" / "local").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    config = load("", "data.eval=[a.csv, '*.tsv']", "store.path=s")
    assert config.data.train == [str(tmp_path / "rows/train.jsonl")]
    assert config.data.eval == [str(tmp_path / "elsewhere" / name) for name in ("a.csv", "*.tsv")]
    assert config.store.folder == tmp_path / "elsewhere/s"
    assert config.model.path == "owner/model"
    assert load("", "model.path=local").model.path == str(tmp_path / "elsewhere/local")
    assert load("", "data.train=rows\\*.csv").data.train == [str(tmp_path / "elsewhere/rows/*.csv")]


def test_overrides_reach_any_depth_and_keep_text_as_typed(load):
    config = load("", "train.lora.r=4", "train.learning_rate=1e-4", "tracking.tags.note=a: b #c")
    assert (config.train.lora.r, config.train.learning_rate) == (4, 1e-4)
    assert config.tracking.tags == {"note": "a: b #c"}
    assert load("train: {lora: {r: 4}}", "train.lora=null").train.lora is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(text=MINIMAL.replace("\n", "\r\n"), encoding=encoding) == load()


def test_a_choice_may_be_in_any_letter_case(load):
    typed = load("compute: {strategy: ZeRO2}", "recipe=ELBO-KTO", "model.dtype=BFloat16")
    assert typed == load("compute: {strategy: zero2}", "model.dtype=bfloat16")


def test_names_and_tags_stay_as_typed(load):
    more = "seed: &seed 7\nname: 2026-01-02\ntracking: {tags: {v: 1.10, debug: true, seed: *seed}}"
    config = load(more, "model.revision=123e4567", "tracking.tags.id=007")
    assert (config.seed, config.name, config.model.revision) == (7, "2026-01-02", "123e4567")
    assert config.tracking.tags == {"v": "1.10", "debug": "true", "seed": "7", "id": "007"}


def test_merge_keys_are_followed(load):
    assert load("train: {<<: {epochs: 2, global_batch: 4}, epochs: 3}") == load(
        "train: {epochs: 3, global_batch: 4}"
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("recipe", "Recipe", r"recipe: missing \(there is 'Recipe'\)"),
        ("recipe: ", "recipe:\xa0", "Line 1 has a no-break space"),
        ("recipe: ", "recipe:", "Line 1 lacks a space after its colon"),
        ("recipe: ", "recipe = ", "Line 1 has = after its key"),
        ("elbo_kto", "\u201celbo_kto\u201d", "Line 1 has curly quotes"),
        ("recipe", "```yaml\nrecipe", "Line 1 is a Markdown code fence"),
        ("  train", "\ttrain", "Line 4 is indented with a tab"),
        ("rows/train.jsonl", '"rows\\train.jsonl"', "data.train = .*Use single quotes"),
        ("rows/train.jsonl", '"C:\\Users\\a.jsonl"', "line 4: .*Use single quotes"),
    ],
)
def test_a_slip_of_typing_or_pasting_is_named(load, old, new, message):
    with pytest.raises(InputError, match=message):
        load(text=MINIMAL.replace(old, new))


def test_another_encoding_is_named(load):
    with pytest.raises(InputError, match=r"run\.yaml, line 5: not UTF-8"):
        load("# café", encoding="cp1252")


def multiplying(form):
    lines = (f"a{n}: &a{n} " + form.replace("*", f"*a{n - 1}") for n in range(1, 12))
    return "\n".join(["a0: &a0 {k: v}", *lines])


def test_an_empty_section_means_its_defaults(load):
    assert load("train:\ncompute:\n") == load()


def test_a_mapping_or_list_with_nothing_under_it_is_empty(load):
    assert load("  ignore_keys:\ntracking:\n  tags:\ncompute:\n  deepspeed:\n") == load()
    assert load("tracking: {tags: {a: b}}", "tracking.tags=") == load()


def test_a_pattern_in_an_override_is_text(load):
    data = load("", "data.prompt={context}: {question}", 'data.answer="{a}\\n{b}"').data
    assert (data.prompt, data.answer) == ("{context}: {question}", "{a}\n{b}")


@pytest.mark.parametrize(
    "text",
    ["[Role] be brief", "{name}: hi", "007", "1e3", "true", "'tis so", '"A" or "B"', "a #b", ""],
)
def test_an_override_of_a_text_setting_is_the_text_as_typed(load, text):
    assert load("", f"model.system_prompt={text}").model.system_prompt == text


def test_texts_that_look_like_numbers_stay_as_typed_wherever_the_setting_takes_text(load):
    sft = MINIMAL.replace("elbo_kto", "sft")
    tokens = ["007", "1.10", "0x1F", "1_000", "true", "2026-01-02", ".inf"]
    listed = f"[{','.join(tokens)}]"
    for config in (
        load("", f"sft.new_tokens={listed}", text=sft),
        load("", f"sft={{new_tokens: {listed}}}", "recipe=sft"),
        load(f"sft: {{new_tokens: {listed}}}", text=sft),
    ):
        assert config.sft.new_tokens == tokens
    more = "  columns: {prompt: 1.10}\ncompute: {slurm: {options: {nice: 010, exclusive: true}}}"
    config = load(more, "data.train=[{path: 1.10, weight: 2}]", "seed=007", "data.limit=1e3")
    assert (config.data.columns.question, config.data.train[0]) == ("1.10", "1.10")
    assert (config.data.weights, config.seed, config.data.limit) == ([2], 7, 1000)
    assert config.compute.slurm.options == {"nice": "010", "exclusive": True}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            "train: {learnig_rate: 1}",
            "train.learnig_rate: unknown key. Did you mean train.learning_rate",
        ),
        ("learning_rate: 1", "Did you mean train.learning_rate"),
        ("train: {lora: {rank: 4, alfa: 3}}", "Did you mean train.lora.alpha"),
        ("train: {global_batch: 0}", "train.global_batch = 0: should be greater than 0"),
        ("train: {learning_rate: .nan}", "train.learning_rate = nan"),
        ("train: {save_every: often}", "train.save_every = 'often': .* or should be 'epoch'"),
        ("train: {eval_every: 5}", "needs held-out rows"),
        ("train: {lora: {dropout: 0.1}}", "dropout must be 0"),
        ("train: 3", "train = 3: should be a section"),
        ("elbo_kto: {keep_desirable: 0, keep_undesirable: 0}", "cannot both be 0"),
        ("compute: {devices: [0, 0]}", "each GPU once"),
        ("compute: {deepspeed: {fp16: {enabled: true}}}", "would change the maths"),
        ("compute: {deepspeed: {steps_per_print: 1}}", "need strategy: zero2 or zero3"),
        ("tracking: {tags: {gpus(8): x}}", "not 'gpus"),
        ("tracking: {tags: {team: [a]}}", "tracking.tags.team: should be text"),
        ("tracking: {tags: {a: b, team: }}", "tracking.tags.team: has no value"),
        ("tracking: {tags: a}", "tracking.tags = 'a': should be a mapping"),
        ("  eval: [a.csv, [b.csv]]", r"data.eval\[1\]: should be text"),
        ("seed:", "seed: has no value"),
        ("  prompt: {question}", "data.prompt: should be text. Put quotes"),
        ("  prompt: '{question'", "data.prompt = .*has a lone brace"),
        ("  answer: '{\"a\": 1}'", "data.answer = .*a brace as {{"),
        ("  prompt: '{a:>999999999}'", "something other than a column"),
        ("  prompt: a\n  columns: {question: b}", "prompt or columns.question, not both"),
        ("name: ../x", "name = '../x'"),
        ("seed: 1\nseed: 2", "line 6: not valid YAML: found duplicate key"),
        ("train:\n\tepochs: 1", "line 6: not valid YAML"),
        ("#" * 2**20, "at most 1 MiB"),
        (multiplying("[*, *, *, *, *, *, *, *]"), "past the limit of 100,000 values"),
        (multiplying("{<<: [*, *, *, *, *, *, *, *]}"), "past the limit of 100,000 values"),
        ("compute: {deepspeed: &itself {a: *itself}}", "past the limit of 32 levels"),
        ("seed:\n" + "- " * 100_000, "past the limit of 32 levels"),
        ("seed: " + "9" * 5000, "not valid YAML"),
        ("seed: !!bool maybe", "not valid YAML"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named(load, more, message):
    with pytest.raises(InputError, match=rf"run\.yaml.*{message}"):
        load(more)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recipe=kto", "'kto' is unknown"),
        ("model.dtype=float16", "should be 'auto', 'float32' or 'bfloat16'"),
        ("epochs", "KEY=VALUE"),
        ("recipe.x=1", "recipe is a value"),
        ("data=", "data.train: missing"),
    ],
)
def test_a_bad_override_is_named(load, override, message):
    with pytest.raises(InputError, match=message):
        load("", override)
