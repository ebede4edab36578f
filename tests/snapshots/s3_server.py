"""A real S3 server on loopback (SeaweedFS), and a relay that damages the way to it."""

import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from lightning_ft.lifetime import die_with_parent
from tests.harness import wait_until
from tests.ports import reserve_port
from tests.snapshots.processes import Child

KEY, SECRET = "test-key", "test-secret"
WEED = shutil.which("weed")
needs_server = pytest.mark.skipif(WEED is None, reason="SeaweedFS (`weed`, from conda-forge) is not installed")


def aim_at(port, monkeypatch):
    """Gives clients their endpoint and credentials, and no other place in which to look for any."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setattr("fsspec.config.conf", {})
    monkeypatch.setattr("lightning_ft.snapshots.remote._FILE_SYSTEMS", {})  # each keeps the endpoint that it began with
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # so that the retries under test are those that we ask for
    }.items():
        monkeypatch.setenv(name, value)


class _Weed:
    def __init__(self, folder, command, options, port):
        self.folder, self.port = folder, port
        self._arguments = [WEED, "-logtostderr", command, "-ip.bind=127.0.0.1"]
        self._arguments += [f"-{name}={value}" for name, value in options.items()]
        self._ports = [value for name, value in options.items() if "port" in name]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        for port in self._ports:  # It has no option to put these elsewhere.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()

    def start(self):
        log = self.folder / f"{self.port}.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self._arguments, cwd=self.folder, env={}, stdout=output, stderr=output, preexec_fn=die_with_parent
            )

        def listens():
            assert self.process.poll() is None, log.read_text()[-2000:]
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listens, 120)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Storage(_Weed):
    """The processes behind the gateway, which hold the data. They hold writes back for their first 15 s."""

    def __init__(self, folder):
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        ports = {name: reserve_port() for name in names}
        self.filer = f"127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}"
        options = {
            "ip": "127.0.0.1",
            "dir": folder,
            "filer": "true",
            "master.telemetry": "false",
            "master.electionTimeout": "500ms",
            "master.heartbeatInterval": "50ms",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
        }
        super().__init__(folder, "server", options | ports, ports["filer.port"])


class Gateway(_Weed):
    """Speaks S3."""

    def __init__(self, storage):
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (storage.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        port, grpc = reserve_port(), reserve_port()
        options = {"filer": storage.filer, "config": "s3.json", "port": port, "port.grpc": grpc, "port.iceberg": 0}
        super().__init__(storage.folder, "s3", options, port)


@contextmanager
def relay(port, *, hold_after=None, lose_reply_to=None):
    """Yields a child that has sent its port, and sends "struck" when its fault happens.

    `hold_after`: passes on this many bytes from clients, and no more. `lose_reply_to`: once, cuts the connection
    instead of passing on the reply to a request that contains these bytes.
    """

    def serve(child):
        listener = socket.create_server(("127.0.0.1", 0))
        child.send(listener.getsockname()[1])
        passed, struck, doomed = 0, False, set()

        def strike():
            nonlocal struck
            if not struck:
                struck = True
                child.send("struck")

        def forward(source, target, upwards):
            nonlocal passed
            with suppress(OSError):
                while data := source.recv(16384):
                    if upwards:
                        passed += len(data)
                        if hold_after is not None and passed > hold_after:
                            strike()
                            continue
                        if lose_reply_to is not None and lose_reply_to in data.lower():
                            doomed.add(target)
                    elif source in doomed and not struck and not data.startswith(b"HTTP/1.1 100"):
                        strike()
                        break
                    target.sendall(data)
            for side in (source, target):
                with suppress(OSError):
                    side.shutdown(socket.SHUT_RDWR)

        while True:
            client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            threading.Thread(target=forward, args=(client, server, True)).start()
            threading.Thread(target=forward, args=(server, client, False)).start()

    with Child(serve) as child:
        child.port = child.receive()
        yield child
