"""Only the owner gets into the embedded servers, and the password goes nowhere else."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from playwright.sync_api import expect
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from tests.support.browser import MILLISECONDS, sign_in
from tests.support.cli import descendants, report, wait_for, write_config
from tests.support.runs import kto_settings
from tests.support.servers import free_ports
from vlmcore.errors import InputError
from vlmflow.tasks.compute import slurm
from vlmflow.tasks.services.access import hold, listen_on, make_home_private, password
from vlmflow.tasks.services.addresses import Served, serving_lease
from vlmflow.tasks.services.prefect_server import find_server, prefect_server

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs a second account")


def with_serve(test):
    return pytest.mark.slow(pytest.mark.xdist_group("serve")(test))


@pytest.fixture(autouse=True)
def environment(home):
    with patch.dict(os.environ):  # finding a server changes it
        os.environ.pop("VLMFLOW_PASSWORD", None)
        yield


def mode(path):
    return path.stat().st_mode & 0o7777


def status(url, secret=None, **headers):
    auth = secret and ("vlmflow", secret)
    return httpx.get(url, auth=auth, headers=headers, trust_env=False, timeout=120).status_code


def token_of(serving):
    return urlsplit(Path(serving.report["sign_in"]).read_text().split()[0]).fragment


def test_commands_that_start_at_once_make_one_private_password(home):
    make_home_private()
    with ThreadPoolExecutor(8) as pool:
        [made] = set(pool.map(lambda _: password(), range(8)))
    assert len(made) >= 32 and (home / "password").read_text() == f"{made}\n"
    assert (mode(home), mode(home / "password")) == (0o700, 0o600)


def test_a_chosen_password_wins_if_prefect_can_take_it(home):
    os.environ["VLMFLOW_PASSWORD"] = "chosen"
    assert password() == "chosen" and not (home / "password").exists()
    os.environ["VLMFLOW_PASSWORD"] = "perché"
    with pytest.raises(InputError, match="ASCII"):
        password()


def test_an_earlier_home_is_closed_and_still_read(home):
    home.mkdir()
    home.chmod(0o775)
    (home / "served.json").write_text('{"prefect_ui": "http://a:1/v2", "has_password": false}')
    assert not find_server()
    assert mode(home) == 0o700 and Served.read().prefect_ui == "http://a:1/v2"


def test_a_folder_like_tmp_is_refused_and_left_as_it_is(home):
    home.mkdir()
    home.chmod(0o1777)
    with pytest.raises(InputError, match="Set VLMFLOW_HOME to a folder of your own"):
        find_server()
    assert mode(home) == 0o1777


@needs_root
def test_another_accounts_password_and_home_are_not_used(home):
    home.mkdir()
    (home / "password").write_text("known")
    os.chown(home / "password", NOBODY, NOBODY)
    assert password() != "known"
    os.chown(home, NOBODY, NOBODY)
    with pytest.raises(InputError, match="cannot be closed"):
        make_home_private()


def test_a_held_port_takes_its_own_server_again_but_not_two():
    with listen_on("127.0.0.1", 0) as first:
        address = first.getsockname()
        assert hold(*address)
        with pytest.raises(OSError, match="in use"):
            listen_on(*address)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    with listen_on(*address), socket.create_connection(address):
        pass


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_another_account_cannot_take_a_dead_servers_port(host):
    with listen_on("127.0.0.1", 0) as server:
        port = server.getsockname()[1]
        assert hold("127.0.0.1", port)
    os.seteuid(NOBODY)
    try:
        with pytest.raises(OSError, match="in use"):
            listen_on(host, port)
    finally:
        os.seteuid(0)


@pytest.mark.parametrize(
    ("listen", "named", "is_sent"),
    [
        (listen_on, None, True),
        (listen_on, "http://localhost:{port}/api/", True),
        (listen_on, "http://prefect.example:{port}/api", False),
        (lambda *address: socket.create_server(address), None, False),
        (lambda *address: socket.create_server(address), "http://127.0.0.1:{port}/api", False),
    ],
)
def test_the_password_is_only_for_the_server_of_serve(listen, named, is_sent):
    [port] = free_ports(1)
    Served(prefect_api=(api := f"http://127.0.0.1:{port}/api"), prefect_password="s3").write()
    if named:
        os.environ["PREFECT_API_URL"] = named.format(port=port)
    with serving_lease().acquire(), listen("127.0.0.1", port):
        assert find_server() == bool(named or is_sent)
    assert os.environ.get("PREFECT_API_AUTH_STRING") == ("vlmflow:s3" if is_sent else None)
    assert not is_sent or os.environ["PREFECT_API_URL"] == api


def test_a_slurm_job_gets_no_password(tmp_path):
    (sbatch := tmp_path / "sbatch").write_text(f"#!/bin/sh\n{shutil.which('env')} > $0.env\n")
    sbatch.chmod(0o755)
    os.environ.update(PATH=str(tmp_path), HF_TOKEN="kept", VLMFLOW_PASSWORD="s3cret")
    os.environ["PREFECT_API_AUTH_STRING"] = "vlmflow:s3cret"
    slurm.submit(["true"], {})
    given = (tmp_path / "sbatch.env").read_text()
    assert "HF_TOKEN=kept" in given and "s3cret" not in given


@pytest.mark.slow
def test_a_commands_own_server_asks_for_the_password(used_home):
    os.environ.update(PREFECT_HOME=str(used_home / "prefect"), DO_NOT_TRACK="true")
    with prefect_server() as wait_for_server:
        wait_for_server()
        hello = f"{os.environ['PREFECT_API_URL']}/hello"
        assert [status(hello, given) for given in (None, "guess", password())] == [401, 401, 200]
    assert "PREFECT_API_AUTH_STRING" not in os.environ


@with_serve
def test_both_servers_ask_for_the_password_or_the_links_token(serving):
    api, mlflow, secret = serving.prefect.api, serving.report["mlflow"], serving.prefect.password
    experiment = f"{mlflow}/api/2.0/mlflow/experiments/get?experiment_id=0"
    for url in (f"{api}/admin/settings", experiment, mlflow):
        found = [status(url, given) for given in (None, "guess", secret, token_of(serving))]
        assert found == [401, 401, 200, 200]
    assert status(experiment, secret, origin=mlflow) == 200
    assert status(experiment, secret, origin="http://127.0.0.1:8888") == 403
    assert secret not in str(serving.prefect.get("/admin/settings"))
    for path in ("events/in", "events/out", "logs/out", "work_pools/vlmflow/workers/connect"):
        address = f"ws{api.removeprefix('http')}/{path}"
        with pytest.raises(WebSocketException):
            connect(address, proxy=None).close()
        with connect(address, subprotocols=["prefect"], proxy=None) as opened:
            opened.send('{"type": "auth", "token": "vlmflow:guess"}')
            with pytest.raises(WebSocketException, match="1008"):
                opened.recv()


@with_serve
def test_the_links_sign_a_browser_into_both_uis_without_the_password(serving, chromium):
    with chromium.new_context() as context:
        context.set_default_timeout(MILLISECONDS)
        page = context.new_page()
        page.goto(f"{serving.report['prefect']}/deployments")
        expect(page.locator("input[type=password]")).to_be_visible()
        sign_in(page, serving.report["sign_in"])
        page.goto(f"{serving.report['prefect']}/deployments")
        expect(page.get_by_role("link", name="new-sft")).to_be_visible()
        page.goto(f"{serving.report['mlflow']}/#/experiments")
        expect(page.get_by_role("link", name="Default").first).to_be_visible()
        assert context.cookies() == []


@with_serve
def test_the_stock_clients_get_in_as_the_manual_says(serving):
    secret = serving.prefect.password
    given = os.environ | {
        "PREFECT_HOME": str(serving.folder / "own-prefect"),
        "PREFECT_API_URL": serving.prefect.api,
        "PREFECT_API_AUTH_STRING": f"vlmflow:{secret}",
        "MLFLOW_TRACKING_URI": serving.report["mlflow"],
        "MLFLOW_TRACKING_USERNAME": "vlmflow",
        "MLFLOW_TRACKING_PASSWORD": secret,
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "no_proxy": "127.0.0.1",
    }
    for line, shown in (
        ("prefect work-pool ls", "vlmflow"),
        ("mlflow experiments search", "Default"),
    ):
        command = [sys.executable, "-m", *line.split()]
        assert shown in subprocess.check_output(command, env=given, text=True)


@with_serve
def test_runs_need_no_step_and_leave_the_password_nowhere(serving, llada):
    settings = kto_settings(folder := serving.folder / "access", llada) | {"store": {}}
    config = str(write_config(folder, settings))
    flow_run = serving.prefect.start("config-file/run-a-file", path=config)
    wait_for(lambda: serving.record(flow_run), every=0.5)
    lines = [psutil.Process(serving.process.pid), *descendants(serving.process)]
    shown = str([process.as_dict(["cmdline"]) for process in lines]) + str(serving.report)
    assert serving.prefect.wait(flow_run)["type"] == "COMPLETED"
    from_a_shell = report("run", config, "seed=5", "--until", "prepare")["prefect_url"]
    assert serving.prefect.state(from_a_shell.rpartition("/")[2])["type"] == "COMPLETED"

    files = {path: path.read_bytes() for path in serving.home.rglob("*") if path.is_file()}
    secrets = {serving.prefect.password: ["password", "served.json"]}
    for secret, names in (secrets | {token_of(serving): ["sign-in.txt"]}).items():
        found = sorted((x.name, mode(x)) for x, data in files.items() if secret.encode() in data)
        assert found == [(name, 0o600) for name in names] and secret not in shown
    assert mode(serving.home) == 0o700


@with_serve
@pytest.mark.parametrize(("module", "ui"), [("prefect_app", "prefect"), ("--app-name", "mlflow")])
def test_a_server_that_dies_keeps_its_port_and_comes_back(serving, module, ui):
    [server] = [p for p in descendants(serving.process, module) if p.ppid() == serving.process.pid]
    for process in (*(tree := server.children(recursive=True)), server):
        process.kill()
    psutil.wait_procs(tree, timeout=1)
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", urlsplit(serving.report[ui]).port))
    assert status(f"{serving.report[ui]}/", token_of(serving)) == 200
