"""Ray's Jobs API, over its documented HTTP interface.

Ray's own client sets no timeouts, and lets `RAY_ADDRESS` overrule the address that it is given.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from raytrain.core.errors import InputError, Mishap, RaytrainError
from raytrain.core.secrets import mask_credentials

_CONNECT_S, _ANSWER_S, _UPLOAD_S = 10, 60, 600
_TOKEN_PLACES = "RAY_AUTH_TOKEN, the file that RAY_AUTH_TOKEN_PATH names, or ~/.ray/auth_token"


class Unreachable(Mishap):
    pass


class NoSuchJob(InputError):
    pass


@dataclass(frozen=True)
class JobState:
    id: str
    status: str
    """PENDING, RUNNING, STOPPED, SUCCEEDED or FAILED."""
    message: str
    metadata: dict[str, str]
    began: int

    @property
    def has_ended(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")


class JobsApi:
    def __init__(self, address: str) -> None:
        self._url = (address if "://" in address else f"http://{address}").rstrip("/")
        self.address = mask_credentials(self._url)
        if not self._url.startswith(("http://", "https://")):
            raise InputError(f"{self.address} is not a Ray dashboard. Give its URL, such as http://127.0.0.1:8265.")
        self._token = _token()

    def ray_version(self) -> str:
        return str(self._json("GET", "version").get("ray_version"))

    def upload(self, archive: bytes) -> str:
        """Gives its URI. That is made from its content, so nodes never take an older one for it."""
        name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:40]}.zip"
        self._request("PUT", f"packages/gcs/{name}", data=archive, timeout=(_CONNECT_S, _UPLOAD_S))
        return f"gcs://{name}"

    def submit(self, job: str, entrypoint: str, runtime_env: dict[str, Any], metadata: dict[str, str]) -> None:
        order = {"submission_id": job, "entrypoint": entrypoint, "runtime_env": runtime_env, "metadata": metadata}
        self._json("POST", "jobs/", json=order)

    def state(self, job: str) -> JobState:
        return _state(self._json("GET", f"jobs/{quote(job, safe='')}"))

    def states(self) -> list[JobState]:
        return [_state(job) for job in self._json("GET", "jobs/") if job.get("submission_id")]

    def output(self, job: str) -> str:
        return str(self._json("GET", f"jobs/{quote(job, safe='')}/logs").get("logs") or "")

    def stop(self, job: str) -> None:
        self._json("POST", f"jobs/{quote(job, safe='')}/stop")

    def _json(self, method: str, path: str, **options: Any) -> Any:
        with suppress(ValueError):
            return self._request(method, path, timeout=(_CONNECT_S, _ANSWER_S), **options).json()
        raise InputError(f"{self.address} does not answer as a Ray dashboard. Its port is usually 8265.")

    def _request(self, method: str, path: str, **options: Any) -> Any:
        import requests

        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        try:
            response = requests.request(method, f"{self._url}/api/{path}", headers=headers, **options)
        except requests.RequestException as error:
            raise Unreachable(
                f"There is no answer from a Ray dashboard at {self.address} ({type(error).__name__}). "
                "Check the address, which usually ends in :8265, and your tunnel or port-forward."
            ) from None
        if response.status_code in (401, 403):
            fault = "refuses your token" if self._token else "asks for a token"
            raise InputError(f"The cluster at {self.address} {fault}. Put the cluster's own in {_TOKEN_PLACES}.")
        if response.status_code == 404 and path.startswith("jobs/"):
            raise NoSuchJob(f"The cluster at {self.address} does not know this job. It may have been restarted.")
        if not response.ok and response.status_code != 404:
            kind = Unreachable if response.status_code > 500 else RaytrainError
            last_line = response.text.strip().rpartition("\n")[2][:300]
            raise kind(f"The cluster at {self.address} answers {response.status_code}: {last_line}")
        return response


def _state(job: dict[str, Any]) -> JobState:
    return JobState(
        job["submission_id"],
        job["status"],
        job.get("message") or "",
        job.get("metadata") or {},
        job.get("start_time") or 0,
    )


def _token() -> str | None:
    """Looked for as Ray does."""
    token, stated = os.environ.get("RAY_AUTH_TOKEN"), os.environ.get("RAY_AUTH_TOKEN_PATH")
    file = Path(stated or Path.home() / ".ray/auth_token")
    if not token and (stated or file.is_file()):
        try:
            token = file.read_text("utf-8-sig")
        except (OSError, UnicodeError):
            raise InputError(f"The token in {file} cannot be read. Correct RAY_AUTH_TOKEN_PATH.") from None
    if (token := (token or "").strip()) and not (token.isascii() and token.isprintable()):
        raise InputError(f"The token has characters that no token has. Check {_TOKEN_PLACES}.")
    return token or None
