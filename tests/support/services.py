"""Real servers on loopback: an S3 store, MLflow, and a Ray cluster with its dashboard."""

import http.client
import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pyarrow.fs

from tests.support.command import wait_until
from tests.support.experiments import ROOT

S3_SECRET = "dummy-s3-secret"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def s3_environment(endpoint):
    """Without the last two, AWS's library would ask a metadata service."""
    credentials = {"AWS_ACCESS_KEY_ID": "dummy-s3-key", "AWS_SECRET_ACCESS_KEY": S3_SECRET}
    return credentials | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def running(command, log, **options):
    with log.open("w") as file:
        process = psutil.Popen([*map(str, command)], stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.Error):
                    member.kill()
        process.wait()


def answers(host, port, path="/"):
    with suppress(OSError, http.client.HTTPException):
        connection = http.client.HTTPConnection(host, port, timeout=5)
        connection.request("GET", path)
        return connection.getresponse().status < 500
    return False


@contextmanager
def s3_server(folder):
    """Gives its port. It has a bucket called `bucket`."""
    port = free_port()
    with running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], folder / "s3.log"):
        wait_until(lambda: answers("127.0.0.1", port))
        options = {"access_key": "any", "secret_key": "any", "region": "us-east-1", "allow_bucket_creation": True}
        pyarrow.fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{port}", **options).create_dir("bucket")
        yield port


def mlflow_command(host, port, database, artifacts):
    options = [f"--backend-store-uri={database}", f"--artifacts-destination={artifacts}", "--workers=1"]
    return [sys.executable, "-m", "mlflow", "server", f"--host={host}", f"--port={port}", *options]


@contextmanager
def mlflow_server(folder):
    """Gives its port, which may not answer yet."""
    port = free_port()
    command = mlflow_command("127.0.0.1", port, f"sqlite:///{folder}/mlflow.db", folder / "artifacts")
    with running(command, folder / "mlflow.log", env=os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}):
        yield port


@contextmanager
def local_cluster(folder, variables):
    """By the script that users have. Gives the variables that lead to it."""
    script = [sys.executable, ROOT / "cluster/local.py", f"--state={folder}/cluster"]
    try:
        subprocess.run([*script, "start", f"--port={free_port()}"], env=os.environ | variables, check=True, timeout=320)
        yield dict(
            line.removeprefix("export ").split("=") for line in (folder / "cluster/env").read_text().splitlines()
        )
    finally:
        subprocess.run([*script, "stop"], check=True, timeout=60)


class Gateway(ThreadingHTTPServer):
    """Stands before a server, notes what is asked of it, and can fail requests."""

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target_port, self.requests, self.failures_left = target_port, [], 0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def forward(self):
        body = self._body()
        self.server.requests.append((self.command, self.path, dict(self.headers)))
        if self.server.failures_left:
            self.server.failures_left -= 1
            self.send_error(503)
            return
        target = http.client.HTTPConnection("127.0.0.1", self.server.target_port)
        passed = {
            name: value for name, value in self.headers.items() if name.lower() not in ("transfer-encoding", "expect")
        }
        target.request(self.command, self.path, body, passed)
        response = target.getresponse()
        content = response.read()
        self.send_response(response.status)
        for name, value in response.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *_):
        pass
