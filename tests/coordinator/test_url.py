from dataclasses import replace
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_ft.coordinator.url import MAX_URL_CHARACTERS, CoordinatorUrl
from lightning_ft.errors import ConfigurationError

FUZZ = settings(max_examples=300, deadline=None, database=None, derandomize=True)
SEEDS = ["tcp://host:1/run", "etcd://u:p@a,[fd00::1]:2/run", "etcds://a.b/run?cacert=x&cert=y&key=%2Fz"]


@st.composite
def mangled(draw):
    text = draw(st.sampled_from(SEEDS))
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        text = (
            text[:at] + draw(st.text("@:/?&=%[],.0a \n") | st.text(max_size=3)) + text[at + draw(st.integers(0, 2)) :]
        )
    return text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tcp://host/run", CoordinatorUrl("tcp", (("host", 29600),), "run")),
        ("\ufeffTCP://Host:1/Run/\r\n", CoordinatorUrl("tcp", (("host", 1),), "Run")),
        ("etcd://a, [FD00:0::1]:2,a/run", CoordinatorUrl("etcd", (("a", 2379), ("fd00::1", 2)), "run")),
        ("etcds://u:p%40@a/r?cacert=/c", CoordinatorUrl("etcds", (("a", 2379),), "r", "u", "p@", cacert="/c")),
    ],
)
def test_accepted(text, expected):
    assert CoordinatorUrl.parse(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (29600, "of type int"),
        ("host:1/run", "does not start with"),
        ("tcp://host:1", "needs a run name"),
        ("tcp://host/a/b", "needs a run name"),
        ("tcp://host:70000/run", "port outside"),
        ("tcp://fd00::1/run", r"\[fd00::1\]:port"),
        ("tcp://a,b/run", "only etcd takes"),
        ("etcd://a/run?cacert=x", "only etcds:// takes"),
        ("etcds://a/run?cert=x", "go together"),
        ("etcds://a/run?verify=no", "an option other than"),
        pytest.param("etcd://" + "a," * MAX_URL_CHARACTERS + "a/run", "longer than 4096", id="too long"),
    ],
)
def test_refused(text, message):
    with pytest.raises(ConfigurationError, match=message):
        CoordinatorUrl.parse(text)


@FUZZ
@given(mangled() | st.text(max_size=MAX_URL_CHARACTERS + 1))
def test_any_text_is_refused_or_prints_as_an_equal_url(text):
    try:
        url = CoordinatorUrl.parse(text)
    except ConfigurationError:
        return
    assert CoordinatorUrl.parse(str(url)) == replace(url, password=None)


@FUZZ
@given(st.text("@:/?&=%#, a1", max_size=6), st.text("@:/?&=%#, a1", max_size=6), st.booleans())
def test_a_password_is_never_shown(before, after, escaped):
    password = f"{before}sesame{after}"
    try:
        url = CoordinatorUrl.parse(f"etcd://user:{quote(password, safe='') if escaped else password}@host/run")
    except ConfigurationError as error:
        assert not escaped and "sesame" not in str(error)
    else:
        assert "sesame" not in f"{url} {url!r}"
        assert url.password == password or not escaped
