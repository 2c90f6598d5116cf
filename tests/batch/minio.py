"""A real S3 server, MinIO, which the tests start on loopback."""

import fnmatch
import os
import shutil
import socket
import subprocess
import time
import urllib.request
import uuid
from contextlib import suppress

import fsspec
import pytest

KEY, SECRET = "test-key", "the-tests-own-secret"


class Server:
    def __init__(self, folder):
        self.folder = folder
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            self.address = "{}:{}".format(*unused.getsockname())

    def start(self):
        program = shutil.which("minio")
        assert program, "these tests need minio on the path: micromamba install -c conda-forge minio-server"
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self.folder)}
        settings |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        command = [program, "server", "--quiet", "--address", self.address, self.folder / "data"]
        self._process = subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL)
        wait_until(self._is_ready, [self._process])

    def _is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError), direct.open(f"http://{self.address}/minio/health/cluster", timeout=5):
            return True

    def stop(self):
        self._process.kill()
        self._process.wait()

    def count(self, address, ending):
        """MinIO keeps a folder for each object, and counting those is cheaper than a listing."""
        # Unlike `rglob`, this passes over a folder that the server has just removed.
        walk = os.walk(self.folder / "data" / address.removeprefix("s3://"))
        return sum(len(fnmatch.filter(folders + files, f"[!.]*.{ending}")) for _, folders, files in walk)


def wait_until(condition, processes):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The drivers see only this server and its keys, and ask no metadata service."""
    server = Server(tmp_path_factory.mktemp("minio"))
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setattr(fsspec.config, "conf", {})
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://{server.address}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "FSSPEC_CONFIG_DIR": str(server.folder),
        }.items():
            patch.setenv(name, value)
        server.start()
        yield server
        server.stop()


@pytest.fixture(scope="module")
def s3(server):
    files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
    files.connect()  # now, since a test may change the key
    return files


@pytest.fixture
def s3_address(s3):
    s3.mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}/out"
