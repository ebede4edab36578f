"""Requests to the members of an etcd cluster through its HTTP gateway: deadlines, failover, TLS and logging in."""

import json
import os
import ssl
from typing import Any

import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from lightning_ft.coordinator.interface import CoordinatorUnavailable
from lightning_ft.coordinator.url import CoordinatorUrl, Endpoint, format_endpoint
from lightning_ft.deadlines import TimedCalls, seconds_until
from lightning_ft.errors import ConfigurationError

PASSWORD_VARIABLE = "LIGHTNING_FT_ETCD_PASSWORD"

Json = dict[str, Any]

# The gateway's status codes are too coarse, so errors are told apart by their words, as etcd's own client does.
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "user name is empty")
_NOT_ALLOWED = ("authentication failed", "permission denied", "user name is empty", "CommonName of client")
_BAD_CERTIFICATE = ("CERTIFICATE_VERIFY_FAILED", "BAD_CERTIFICATE", "CERTIFICATE_REQUIRED", "UNKNOWN_CA")
_NO_SPACE = "database space exceeded"
_NOT_TLS = "WRONG_VERSION_NUMBER"
_HUNG_UP = ("SSLEOFError", "SSLZeroReturnError", "ConnectionResetError")


class EtcdFailure(CoordinatorUnavailable):
    """The message holds etcd's own words, if it answered."""


class EtcdIsFull(EtcdFailure):
    """It serves reads, and refuses writes until somebody mends it."""


class EtcdCluster:
    """Sends each request to a member that answers."""

    def __init__(self, url: CoordinatorUrl) -> None:
        _check_files(url)
        password = os.environ.get(PASSWORD_VARIABLE) if url.password is None else url.password
        if url.user and not password:
            raise ConfigurationError(f"The coordinator {url} has a user but no password. Set {PASSWORD_VARIABLE}.")
        self._url = url
        self._members = [_Member(url, endpoint, password) for endpoint in url.endpoints]
        self._first_answered = False

    def ask(self, path: str, request: Json, deadline: float) -> Json:
        """For requests that do no harm when repeated. It tries each member, starting with the last that answered."""
        failures = []
        for left in range(len(self._members), 0, -1):
            try:
                # A frozen member gets only its share of the time.
                return self._post(path, request, deadline - seconds_until(deadline) * (left - 1) / left)
            except (EtcdFailure, TimeoutError) as failure:
                failures.append(str(failure))
        raise self._explain("; ".join(failures))

    def tell(self, path: str, request: Json, deadline: float) -> Json:
        """Sends the request once, to a member that has been answering."""
        try:
            return self._post(path, request, deadline)
        except EtcdFailure as failure:
            raise self._explain(str(failure)) from None

    @property
    def is_answering(self) -> bool:
        """Whether the last request succeeded."""
        return self._first_answered

    def close(self) -> None:
        for member in self._members:
            member.close()

    def _post(self, path: str, request: Json, deadline: float) -> Json:
        self._first_answered = False
        try:
            answer = self._members[0].post(path, request, deadline)
        except EtcdFailure:
            self._members.append(self._members.pop(0))
            raise
        self._first_answered = True
        return answer

    def _explain(self, failures: str) -> Exception:
        if any(words in failures for words in _NOT_ALLOWED):
            return ConfigurationError(
                f"The coordinator {self._url} turned us away ({failures}). Check the user in the URL, "
                f"{PASSWORD_VARIABLE}, and that the user may read and write the keys under lightning_ft/."
            )
        if any(words in failures for words in (*_BAD_CERTIFICATE, _NOT_TLS)):
            return ConfigurationError(
                f"TLS with the coordinator {self._url} failed ({failures}). "
                "Check that it serves TLS, and the URL's cacert, cert and key."
            )
        if _NO_SPACE in failures:
            return EtcdIsFull(
                f"The coordinator {self._url} has filled its quota and takes no writes ({failures}). etcd keeps every "
                "heartbeat until it is compacted. Run `etcdctl compact --physical REVISION` (it is in `etcdctl "
                "endpoint status -w fields`), then `etcdctl defrag --cluster` and `etcdctl alarm disarm`. To prevent "
                "this, give etcd --auto-compaction-retention=1m, and raise --quota-backend-bytes or heartbeat_timeout."
            )
        # A member that is going down hangs up in the same way, so this is only a hint.
        hung_up = self._url.scheme == "etcds" and any(words in failures for words in _HUNG_UP)
        hint = " If it does not serve TLS, use etcd://." if hung_up else ""
        return EtcdFailure(f"The coordinator does not answer: {failures}.{hint}")


class _Member:
    def __init__(self, url: CoordinatorUrl, endpoint: Endpoint, password: str | None) -> None:
        self._name = format_endpoint(endpoint)
        self._login = {"name": url.user, "password": password} if url.user else None
        self._calls = TimedCalls()  # `requests` limits each socket call, but not the whole, nor DNS
        self._client = Etcd3Client(
            *endpoint,
            protocol="https" if url.scheme == "etcds" else "http",
            ca_cert=url.cacert,
            cert_cert=url.cert,
            cert_key=url.key,
            api_path="/v3/",
        )
        self._client.session.trust_env = False  # a machine's web proxy is not the way to its cluster
        self._client.session.max_redirects = 0

    def post(self, path: str, request: Json, deadline: float) -> Json:
        try:
            return self._calls.run(lambda: self._post_logged_in(path, request, deadline), deadline)
        except Etcd3Exception as error:
            raise EtcdFailure(f"{self._name}: {_reason(error)}") from None
        except (OSError, ValueError, requests.RequestException) as error:
            raise EtcdFailure(f"{self._name}: {error}") from None

    def close(self) -> None:
        self._client.session.close()

    def _post_logged_in(self, path: str, request: Json, deadline: float) -> Json:
        try:
            return self._send(path, request, deadline)
        except Etcd3Exception as error:
            if not self._login or not any(words in _reason(error) for words in _STALE_TOKEN):
                raise
        # etcd refused the request, so sending it again is no second write.
        headers = self._client.session.headers
        headers.pop("Authorization", None)
        try:
            headers["Authorization"] = self._send("auth/authenticate", self._login, deadline).get("token", "")
        except Etcd3Exception as error:
            if "authentication is not enabled" not in _reason(error):
                raise
        return self._send(path, request, deadline)

    def _send(self, path: str, request: Json, deadline: float) -> Json:
        self._client.timeout = seconds_until(deadline)
        answer = self._client.post(self._client.get_url(path), json=request)
        if isinstance(answer, dict):
            answer = answer.get("result", answer)  # the answers of streams are wrapped
        if not isinstance(answer, dict) or "header" not in answer:
            raise ValueError(f"unexpected answer {str(answer)[:200]}")
        return answer


def _reason(error: Etcd3Exception) -> str:
    text = error.detail_text or ""
    try:
        return str(json.loads(text)["message"])
    except (ValueError, KeyError, TypeError):
        return text.rpartition("Caused by ")[2][:300].strip()


def _check_files(url: CoordinatorUrl) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if url.cacert:
            context.load_verify_locations(url.cacert)
        if url.cert:
            context.load_cert_chain(url.cert, url.key, password="")  # or an encrypted key would prompt
    except OSError as error:
        raise ConfigurationError(
            f"The TLS files of the coordinator {url} cannot be loaded: {error}. They must be unencrypted PEM files."
        ) from None
