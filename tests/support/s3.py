"""A real S3 server, SeaweedFS, on loopback."""

import json
import secrets
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.cli import wait_for
from tests.support.servers import free_ports, kill_tree, program


class S3:
    def __init__(self, folder):
        self._folder, self._weed, self._ports = folder, program("weed"), free_ports(8)
        self._process = None
        self.key, self.secret = secrets.token_hex(10), secrets.token_urlsafe(30)
        self.endpoint = f"http://127.0.0.1:{self._ports[0]}"

    @property
    def environment(self):
        """Under which a client asks no other host, and reads none of the user's own settings."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(self._folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(self._folder / "none"),
            "FSSPEC_CONFIG_DIR": str(self._folder / "none"),
            "no_proxy": "127.0.0.1",
        }

    @property
    def files(self):
        import s3fs

        keys = {"key": self.key, "secret": self.secret, "endpoint_url": self.endpoint}
        keys["client_kwargs"] = {"region_name": "us-east-1"}
        return s3fs.S3FileSystem(**keys, use_listings_cache=False)

    def new_bucket(self):
        self.files.mkdir(name := f"tests-{secrets.token_hex(4)}")
        return f"s3://{name}"

    def start(self):
        if self._process and self._process.poll() is None:
            return
        keys = [{"accessKey": self.key, "secretKey": self.secret}]
        user = {"name": "tests", "credentials": keys, "actions": ["Admin"]}
        (self._folder / "users.json").write_text(json.dumps({"identities": [user]}))
        names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
        options = {
            **{"dir": self._folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1"},
            **{"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 500},
            **{"volume.minFreeSpace": "10MiB", "s3.port.iceberg": 0},
            "s3.config": self._folder / "users.json",
            **dict(zip(names, self._ports, strict=True)),
        }
        command = [self._weed, "server", "-s3", *(f"-{k}={v}" for k, v in options.items())]
        with (self._folder / "weed.log").open("a") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self._folder)
        wait_for(self._takes_objects)

    def stop(self):
        if self._process:
            kill_tree(self._process)
        for port in self._ports:
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink()

    def forget_clients(self):
        """A client reads the environment once."""
        type(self.files).clear_instance_cache()

    def _takes_objects(self):
        assert self._process.poll() is None, (self._folder / "weed.log").read_text()[-2000:]
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._ports[0])):
            self.files.pipe_file(f"{self.new_bucket()}/ready", b"x" * 4096)
            return True
        return False


_PARTS = ("s3", "master", "volume", "filer")


@contextmanager
def running_s3(folder):
    server = S3(folder)
    try:
        server.start()
        yield server
    finally:
        server.stop()
