"""What `serve`, `deploy` and `sweep` work out before any server starts."""

import json

import pytest
from jsonschema import validate
from prefect.flows import load_flow_from_entrypoint

from tests.support.cli import vlmflow, write_config
from tests.test_docs import CONFIGS as EXAMPLES
from vlmcore.config.grid import load_sweep
from vlmcore.config.loading import build_config, load_config
from vlmcore.config.registry import RECIPES
from vlmcore.errors import InputError
from vlmflow.deployments import forms
from vlmflow.deployments.definitions import deployments

KTO = {"recipe": "elbo_kto", "name": "kto", "model": {"path": "a/b"}, "data": {"train": "a.jsonl"}}


def fields(schema):
    for field in schema.get("properties", {}).values():
        inner = [found for choice in (field, *field.get("anyOf", ())) for found in fields(choice)]
        yield from inner or [field]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_form_explains_every_field(recipe):
    form = forms.of_recipe(recipe)
    assert [field["title"] for field in fields(form) if not field.get("description")] == []
    assert "$ref" not in json.dumps(form) and "discriminator" not in json.dumps(form)


def test_prefect_can_import_every_deployments_flow():
    for deployment in deployments([]):
        assert load_flow_from_entrypoint(deployment.entrypoint).name == deployment.flow


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_config_fits_its_form_and_comes_back_the_same(path):
    config = load_config(path)
    parameters = forms.as_parameters(config)
    validate(parameters, forms.of_recipe(config.recipe))
    apart = config.model_dump(include={"recipe", "schedule"})  # which are the deployment's
    assert build_config(parameters | apart).model_dump() == config.model_dump()


def test_two_configs_cannot_share_a_deployment(tmp_path):
    (tmp_path / "other").mkdir()
    with pytest.raises(InputError, match="Give it another `name`"):
        deployments([write_config(tmp_path, KTO), write_config(tmp_path / "other", KTO)])


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"cron": "0 2 * *"}, "give minute, hour"),
        ({"cron": "0 25 * * *"}, "bad hour"),
        ({"cron": "0 2 * * *", "timezone": "Rome"}, "tz database"),
    ],
)
def test_a_bad_schedule_is_refused(schedule, message):
    with pytest.raises(InputError, match=message):
        build_config(KTO | {"schedule": schedule})


def test_deploy_needs_a_server():
    assert "no Prefect server" in vlmflow("deploy", status=2).stderr


def test_a_grid_has_every_combination_under_names_that_tell_them_apart(tmp_path):
    grid = ["elbo_kto.beta=0.1, 0.2,", "train.betas=[0.9,0.99],[0.8,0.9]", "train.epochs=3"]
    sweep = load_sweep(write_config(tmp_path, KTO), grid)
    assert [(c.elbo_kto.beta, c.train.betas[0], c.train.epochs) for c in sweep.configs] == [
        (beta, first, 3) for beta in (0.1, 0.2) for first in (0.9, 0.8)
    ]
    assert sweep.configs[0].name == "kto-beta-0.1-betas-0.9-0.99"
    assert sweep.name == load_sweep(tmp_path / "config.yaml", grid).name
    assert sweep.name != load_sweep(tmp_path / "config.yaml", [*grid, "seed=7"]).name


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["elbo_kto.beta=0.1"], "several values"),
        (["elbo_kto.beta=0.1,", "0.2"], "Leave out spaces"),
        (["elbo_kto.beta=0.1,high"], "'high'"),
        (["seed=1,2", "seed=3"], "given twice"),
        (["store.path=a,b"], "must be the same"),
        ([f"seed={','.join(map(str, range(257)))}"], "257 runs"),
    ],
)
def test_a_bad_grid_is_refused_before_its_first_run(tmp_path, grid, message):
    with pytest.raises(InputError, match=message):
        load_sweep(write_config(tmp_path, KTO), grid)
