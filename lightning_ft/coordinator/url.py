"""The `coordinator` setting, checked."""

import ipaddress
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from lightning_ft.errors import ConfigurationError

MAX_URL_CHARACTERS = 4096
DEFAULT_PORTS = {"tcp": 29600, "etcd": 2379, "etcds": 2379}

_TLS_OPTIONS = ("cacert", "cert", "key")
_RUN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_ENDPOINT = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>[A-Za-z0-9_.-]{1,254}))(?::(?P<port>[0-9]{1,5}))?")

Endpoint = tuple[str, int]


@dataclass(frozen=True)
class CoordinatorUrl:
    """`tcp://host:port/run`, or `etcd[s]://[user[:password]@]host:port,.../run[?cacert=...&cert=...&key=...]`."""

    scheme: str
    endpoints: tuple[Endpoint, ...]
    run: str
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    cacert: str | None = None
    cert: str | None = None
    key: str | None = None

    @classmethod
    def parse(cls, text: str) -> "CoordinatorUrl":
        if not isinstance(text, str):
            raise _refusal(f"is of type {type(text).__name__}, not a string")
        if len(text) > MAX_URL_CHARACTERS:
            raise _refusal(f"is longer than {MAX_URL_CHARACTERS} characters")
        scheme, separator, rest = text.removeprefix("\ufeff").strip().partition("://")
        scheme = scheme.lower()
        if not separator or scheme not in DEFAULT_PORTS:
            raise _refusal("does not start with tcp://, etcd:// or etcds://")
        # Cut at the last "@", so that no part of a password is ever taken for a host, whatever it contains.
        credentials, at, rest = rest.rpartition("@")
        rest, _, query = rest.partition("?")
        hosts, _, run = rest.partition("/")
        endpoints = tuple(dict.fromkeys(_parse_endpoint(host, DEFAULT_PORTS[scheme]) for host in hosts.split(",")))
        run = run.removesuffix("/")
        if not _RUN.fullmatch(run):
            raise _refusal("needs a run name of 1 to 128 letters, digits, '.', '_' or '-', a letter or digit first")
        if scheme == "tcp" and (at or len(endpoints) > 1):
            raise _refusal("has credentials or several hosts, which only etcd takes")
        if query and scheme != "etcds":
            raise _refusal("has options, which only etcds:// takes")
        user, colon, password = credentials.partition(":")
        if at and not user:
            raise _refusal("has no user name before '@'")
        login = _unescape(user) if at else None, _unescape(password) if colon else None
        return cls(scheme, endpoints, run, *login, **_parse_options(query))

    def __str__(self) -> str:
        """Without the password."""
        user = f"{quote(self.user, safe='')}@" if self.user else ""
        query = "&".join(f"{name}={quote(getattr(self, name))}" for name in _TLS_OPTIONS if getattr(self, name))
        hosts = ",".join(map(format_endpoint, self.endpoints))
        return f"{self.scheme}://{user}{hosts}/{self.run}{'?' if query else ''}{query}"


def format_endpoint(endpoint: Endpoint) -> str:
    host, port = endpoint
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _parse_endpoint(text: str, default_port: int) -> Endpoint:
    match = _ENDPOINT.fullmatch(text.strip())
    if not match:
        raise _refusal("has a host that is not of the form name:port, 10.0.0.1:port or [fd00::1]:port")
    port = int(match["port"] or default_port)
    if not 1 <= port <= 65535:
        raise _refusal("has a port outside 1 to 65535")
    if match["name"]:
        if not all(1 <= len(label) <= 63 for label in match["name"].removesuffix(".").split(".")):
            raise _refusal("has a host name with a part that is empty or longer than 63 characters")
        return match["name"].lower(), port
    try:
        return str(ipaddress.IPv6Address(match["ipv6"])), port
    except ValueError:
        raise _refusal("has something in brackets that is not an IPv6 address") from None


def _parse_options(query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in query.split("&") if query else ():
        name, _, value = pair.partition("=")
        name = name.lower()
        if name not in _TLS_OPTIONS or name in options or not value:
            raise _refusal("has an option other than cacert=FILE, cert=FILE and key=FILE, once each")
        options[name] = _unescape(value)
    if ("cert" in options) != ("key" in options):
        raise _refusal("has only one of cert and key, which go together")
    return options


def _unescape(text: str) -> str:
    plain = unquote(text, errors="surrogateescape")
    if not plain.isprintable():
        raise _refusal("has a control character, or a %-escape that is not UTF-8")
    return plain


def _refusal(problem: str) -> ConfigurationError:
    """It quotes nothing: in a malformed URL, any part may be the password."""
    return ConfigurationError(
        f"The coordinator URL {problem}. Expected tcp://host:port/run or etcd://host1:2379,host2:2379/run."
    )
