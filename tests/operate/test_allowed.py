"""A form may name only the files of Python and the servers that whoever serves it allowed."""

import pytest

from tests.support.cli import invoke, report, write_config
from vlmcore.config.loading import build_config
from vlmcore.errors import InputError
from vlmflow.tasks.runs.allowed import FROM_A_FORM, VARIABLE, allow, require_allowed

LEAST = {"model": {"path": "a/b"}, "data": {"train": "a.jsonl"}}


def with_reward(path):
    return build_config(LEAST | {"recipe": "dpo", "dpo": {"reward": f"{path}:reward"}})


def test_a_file_is_allowed_by_its_real_place(tmp_path, monkeypatch):
    (good := tmp_path / "rewards").mkdir()
    (good / "link.py").symlink_to(tmp_path / "other.py")
    require_allowed(with_reward(tmp_path / "other.py"))  # from a shell
    monkeypatch.setenv(FROM_A_FORM, "1")
    allow([str(good)], {"dpo/nightly": [str(tmp_path / "nightly.py")]})
    for name in ("rewards/a.py", "rewards/deep/a.py", "nightly.py"):
        require_allowed(with_reward(tmp_path / name))
    for name in ("other.py", "rewards/../other.py", "rewards/link.py", "rewards2/a.py"):
        with pytest.raises(InputError, match=r"dpo.reward: a form may not name .*serve --allow"):
            require_allowed(with_reward(tmp_path / name))
    allow([], {})  # the next `serve`
    require_allowed(with_reward(tmp_path / "nightly.py"))
    with pytest.raises(InputError):
        require_allowed(with_reward(good / "a.py"))
    monkeypatch.setenv(VARIABLE, f",{good}")
    require_allowed(with_reward(good / "a.py"))


def test_a_server_gets_the_key_only_if_it_is_allowed(monkeypatch):
    def asking(url):
        return build_config(
            LEAST | {"recipe": "distill", "distill": {"server": {"url": url, "model": "m"}}}
        )

    monkeypatch.setenv(FROM_A_FORM, "1")
    allow(["http://127.0.0.1:800/"], {})
    require_allowed(asking("http://127.0.0.1:800/v1"))
    with pytest.raises(InputError, match=r"distill\.server\.url: a form may not name"):
        require_allowed(asking("http://127.0.0.1:8000/v1"))
    assert "no file, folder or http" in invoke("serve", "--allow", "absent.py", status=2)["error"]


@pytest.mark.slow
@pytest.mark.xdist_group("serve")
def test_a_form_runs_a_file_only_once_a_deployed_config_has_named_it(serving, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\ndef right(answer, row):\n    return 1\n"
    (tmp_path / "own.py").write_text(code)
    (tmp_path / "said.jsonl").write_text('{"question": "a", "answer": "b", "prediction": "b"}\n')
    form = {
        "data": {"eval": [str(tmp_path / "said.jsonl")]},
        "store": {"path": str(tmp_path / "s")},
    }
    form["evaluate"] = {"metric": f"{tmp_path}/own.py:right"}
    prefect = serving.prefect

    state = prefect.wait(prefect.start("evaluate/new-evaluate", **form))
    assert state["type"] == "FAILED" and "evaluate.metric: a form may not name" in state["message"]
    assert not (tmp_path / "ran").exists()

    report("deploy", write_config(tmp_path, form | {"recipe": "evaluate", "name": "own"}))
    assert prefect.wait(prefect.start("evaluate/new-evaluate", **form))["type"] == "COMPLETED"
    prefect.http.delete(f"/deployments/{prefect.deployment('evaluate/own')['id']}")
