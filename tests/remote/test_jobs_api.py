"""The Jobs client against a stand-in for Ray's dashboard."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import raytrain
from raytrain.core.errors import InputError, TransientError
from raytrain.remote import jobs_api
from raytrain.remote.following import latest_job
from raytrain.remote.jobs_api import JobsApi
from raytrain.remote.sending import NAME, STORAGE
from tests.support.experiments import experiment
from tests.support.services import free_port

LOGIN = "Basic bWU6b3RoZXI="  # me:other


class Dashboard(BaseHTTPRequestHandler):
    def do_GET(self):
        given = [self.headers[name] for name in ("Authorization", "X-Ray-Authorization") if name in self.headers]
        self.server.tokens.append(" and ".join(given))
        self.server.is_awake.wait()
        status, kind, body = self.server.answer
        lacks_login = self.server.login not in (None, self.headers["Authorization"])
        self.send_response(401 if lacks_login or (given and self.server.is_open) else status)
        self.send_header("Content-Type", kind)
        self.send_header("Location", f"https://127.0.0.1{self.path}")
        if lacks_login:
            self.send_header("WWW-Authenticate", 'Basic realm="proxy"')
        with suppress(ConnectionError):  # the client may have given up
            self.end_headers()
            self.wfile.write(body.encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


@pytest.fixture
def dashboard(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "dummy")
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    Path("netrc").write_text("machine 127.0.0.1 login me password other")
    monkeypatch.setenv("NETRC", "netrc")
    with ThreadingHTTPServer(("127.0.0.1", 0), Dashboard) as server:
        server.address, server.tokens, server.is_awake = f"127.0.0.1:{server.server_port}", [], threading.Event()
        server.answer, server.is_open, server.login = (200, "application/json", '{"ray_version": "2"}'), False, None
        server.is_awake.set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.is_awake.set()
        server.shutdown()


def job(id_, status, began, name="tiny"):
    fields = {"submission_id": id_, "status": status, "start_time": began, "metadata": {NAME: name, STORAGE: "runs"}}
    return {"type": "SUBMISSION", "entrypoint": "drive"} | fields


def test_the_running_job_is_found_at_the_given_address_with_the_token(dashboard, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", f"http://127.0.0.1:{free_port()}")
    driver = {"type": "DRIVER", "entrypoint": "python", "status": "RUNNING"}
    jobs = [driver, job("a", "RUNNING", 1), job("b", "FAILED", 2), job("c", "RUNNING", 3, "other")]
    dashboard.answer = 200, "application/json", json.dumps(jobs)
    assert [latest_job(JobsApi(dashboard.address), named).receipt.job for named in ("tiny", "b")] == ["a", "b"]
    assert dashboard.tokens == ["Bearer dummy"] * 2


@pytest.mark.parametrize(("token", "sent"), [("dummy", ["Bearer dummy", "", ""]), ("", ["", ""])])
def test_a_cluster_without_authentication_is_reached_despite_a_token_or_a_netrc(dashboard, monkeypatch, token, sent):
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    dashboard.is_open = True
    api = JobsApi(dashboard.address)
    assert api.ray_version() == api.ray_version() == "2"
    assert dashboard.tokens == sent


def test_a_proxy_that_asks_gets_the_login_beside_the_token(dashboard):
    dashboard.login, both = LOGIN, f"{LOGIN} and Bearer dummy"
    assert JobsApi(dashboard.address).ray_version() == "2"
    assert dashboard.tokens == ["Bearer dummy", both]

    Path("netrc").unlink()
    api = JobsApi(f"me:other@{dashboard.address}")
    assert (api.ray_version(), dashboard.tokens[2:], api.address) == ("2", [both], f"http://{dashboard.address}")
    for login, fault in {"": "asks for a login", "me:wrong@": "refuses your login"}.items():
        with pytest.raises(InputError, match=rf"{fault}.*\.netrc"):
            JobsApi(login + dashboard.address).ray_version()


def test_a_redirected_job_is_not_sent_on(dashboard):
    dashboard.answer = 301, "text/html", ""
    with pytest.raises(InputError, match="redirects to"):
        JobsApi(dashboard.address).client._do_request("POST", "/api/jobs/", json_data={"entrypoint": "drive"})
    assert len(dashboard.tokens) == 1


@pytest.mark.parametrize("address", ["ray://me:secret@head:10001", "http://me:secret@head:port", "http://[", "http://"])
def test_what_is_no_dashboards_url_is_refused(address):
    with pytest.raises(InputError, match="is not a Ray dashboard") as refusal:
        JobsApi(address)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("status", "kind", "message"),
    [
        (200, InputError, "does not answer as a Ray dashboard"),
        (301, InputError, r"redirects to https://127\.0\.0\.1\. Give"),
        (401, InputError, "refuses your token"),
        (403, InputError, "refuses your token"),
        (404, InputError, "does not know this job"),
        (502, TransientError, "answers 502: <html>"),
    ],
)
def test_an_unexpected_answer_is_explained(dashboard, status, kind, message):
    dashboard.answer = status, "text/html", "<html>"
    with pytest.raises(kind, match=message):
        JobsApi(dashboard.address).client.get_job_info("a")


def test_a_dashboard_that_hangs_is_given_up(dashboard, monkeypatch):
    monkeypatch.setattr(jobs_api, "_ANSWER_S", 0.05)
    dashboard.answer = 200, "application/json", "{}"
    dashboard.is_awake.clear()
    with pytest.raises(TransientError, match="ReadTimeout"):
        JobsApi(dashboard.address).client.get_job_logs("a")


def test_a_job_is_not_sent_to_a_ray_that_is_not_supported(dashboard):
    dashboard.answer = 200, "application/json", '{"ray_version": "2.40.1"}'
    with pytest.raises(
        InputError, match=r"has Ray 2\.40\.1, and this machine 2\.\d+.*runs on Ray 2\.59, 2\.60 or 2\.61"
    ):
        raytrain.submit(experiment("storage=s3://bucket/runs"), address=f"http://{dashboard.address}", quiet=True)
