"""The compose stack without containers: its own commands, on loopback and in a folder."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.cli import wait_for
from tests.support.servers import free_ports
from tests.support.serving import stop

DOCKER = Path(__file__).parents[2] / "docker"
PASSWORD = "p@ss:w/ord #1"
FOLDERS = [
    Path(sys.executable).parent,
    Path.home() / ".cache/vlmflow-ci/compose/bin",
    *Path("/usr/lib/postgresql").glob("*/bin"),
    "/usr/libexec/docker/cli-plugins",
]
PATH = os.pathsep.join([*map(str, FOLDERS), os.environ["PATH"]])


def program(name):
    return shutil.which(name, path=PATH) or pytest.skip(f"needs {name}")


def compose_config(*more_files, **variables):
    files = [f"--file={DOCKER / name}" for name in ("compose.yaml", *more_files)]
    given = {"POSTGRES_PASSWORD": PASSWORD, "VLMFLOW_PASSWORD": PASSWORD, "VLMFLOW_WORK": "/in"}
    command = [program("docker-compose"), *files, "config", "--format=json"]
    return subprocess.run(command, env=given | variables, capture_output=True, text=True)


class Stack:
    def __init__(self, folder):
        self.folder, self.running = folder, {}
        inside = ("4200", "5000", "5432", "8080")
        self.ports = dict(zip(inside, map(str, free_ports(len(inside))), strict=True))
        text = re.sub(
            r"(postgres|prefect|mlflow)(?=:\d{4})|0\.0\.0\.0", "127.0.0.1", compose_config().stdout
        )
        text = re.sub(rf'(?<=[:"])({"|".join(self.ports)})', lambda m: self.ports[m[1]], text)
        self.config = json.loads(text.replace('"/data', f'"{folder}/data'))

    def environment(self, name):
        given = self.config["services"][name]["environment"]
        own = {"PATH": PATH, "HOME": str(self.folder), "OMP_NUM_THREADS": "1"}
        return own | {key: value for key, value in given.items() if value is not None}

    def start(self, *names):
        for name in names:
            with (self.folder / f"{name}.log").open("a") as log:
                self.running[name] = subprocess.Popen(
                    self.config["services"][name]["command"],
                    env=self.environment(name),
                    cwd=self.folder,
                    stdout=log,
                    stderr=log,
                )
        for name in names:
            wait_for(lambda name=name: self.is_healthy(name), every=0.5)

    def is_healthy(self, name):
        if name in self.running:
            assert self.running[name].poll() is None, (self.folder / f"{name}.log").read_text()
        _, *check = self.config["services"][name]["healthcheck"]["test"]
        return subprocess.run(check, env={"PATH": PATH}, capture_output=True).returncode == 0

    def stop(self, name):
        return stop(self.running.pop(name))

    @contextmanager
    def database(self):
        """What the postgres image does at its first start."""
        settings, port = self.environment("postgres"), self.ports["5432"]
        user, password = settings["POSTGRES_USER"], settings["POSTGRES_PASSWORD"]
        with TemporaryDirectory() as folder:
            unprivileged = {"cwd": folder, "user": "nobody" if os.getuid() == 0 else None}
            shutil.chown(folder, unprivileged["user"] or os.getuid())
            Path(folder, "password").write_text(password)
            create = [program("initdb"), "-D", "db", "-U", user, "-A", "scram-sha-256", "-N"]
            subprocess.run([*create, "--pwfile=password", "-E", "UTF8"], check=True, **unprivileged)
            serve = [program("postgres"), "-D", "db", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
            with subprocess.Popen(serve, **unprivileged) as server:
                try:
                    wait_for(lambda: self.is_healthy("postgres"), every=0.2)
                    subprocess.run(
                        [program("psql"), "-h", "127.0.0.1", "-p", port, "-U", user, "postgres"],
                        input=self.config["configs"]["databases"]["content"].encode(),
                        env={"PGPASSWORD": password},
                        check=True,
                    )
                    yield
                finally:
                    for name in list(reversed(self.running)):
                        self.stop(name)
                    server.terminate()
