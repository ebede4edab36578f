import codecs
import json
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_ft.errors import ConfigurationError
from lightning_ft.report import reader
from lightning_ft.report.page import render_page, render_timeline
from lightning_ft.report.reader import Event, LogFolder
from lightning_ft.report.summary import report_data, status_data, status_text
from tests.report.logs import START, event, many_faults, read, write


@pytest.mark.parametrize(
    "save",
    [
        lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"),
        lambda data: data + b'{"v": 1, "time": 17',
        lambda data: data.rstrip(),
        lambda data: data.replace(b"\n", b"\n\n"),
        lambda data: data.replace(b'"v": 1,', b'"v": 1, "new": [{}],') + b'{"v": 1, "event": "new", "step": "?"}\n',
    ],
    ids=["bom-crlf", "torn", "no-last-newline", "blank-lines", "unknown-fields-and-events"],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, save):
    path = write(tmp_path, many_faults(2))
    clean = read(tmp_path)
    path.write_bytes(save(path.read_bytes()))
    assert read(tmp_path) == clean


def test_a_growing_file_yields_each_event_once_wherever_it_is_cut(tmp_path):
    path = write(tmp_path, many_faults(1))
    first, rest = path.read_bytes().split(b"\n", 1)
    whole = LogFolder(tmp_path).read()[0].events
    path.write_bytes(first + b"\n")
    folder = LogFolder(tmp_path)
    with open(path, "ab", buffering=0) as file:
        for byte in rest:
            file.write(bytes([byte]))
            (log,) = folder.read()
            assert log.events == whole[: len(log.events)]
    assert (log.events, log.damaged_lines) == (whole, 0)

    path.write_bytes(first + b"\n")
    assert folder.read()[0].events == whole[:1]


def test_damaged_lines_are_counted_and_skipped(tmp_path):
    path = write(tmp_path, many_faults(1))
    clean = read(tmp_path).launches
    too_long = json.dumps(event(6, "lost", 1, cause="x" * reader.MAX_LINE_BYTES)).encode()
    wrong = [json.dumps(event(6, "lost") | change).encode() for change in ({"time": float("nan")}, {"step": "one"})]
    damage = [b"\x00\xff", b"[]", b"[" * 100_000, b"9" * 5000, too_long, *wrong]
    path.write_bytes(b"\n".join([*damage, path.read_bytes()]))
    assert (read(tmp_path).launches, read(tmp_path).damaged_lines) == (clean, len(damage))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no event"),
        (b'{"v": 2}\n', "format 2.*Upgrade"),
        ('{"v": 1}\n'.encode("utf-16"), "UTF-16"),
        (b"x\n" * (reader.MAX_DAMAGED_LINES + 1), "is no event log"),
    ],
    ids=["empty", "newer", "utf-16", "other-text"],
)
def test_what_cannot_be_read_is_refused_with_the_reason(tmp_path, content, message):
    write(tmp_path, []).write_bytes(content)
    with pytest.raises(ConfigurationError, match=message):
        read(tmp_path)


def test_an_unreadable_file_among_others_is_named_once(tmp_path, capsys):
    write(tmp_path, many_faults(1))
    other = write(tmp_path, many_faults(1), "b")
    other.write_text(other.read_text(), encoding="utf-16")
    folder = LogFolder(tmp_path)
    for _ in range(2):
        assert [bool(file.events) for file in folder.read()] == [True, False]
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"{other} is left out") and "UTF-16" in line


def test_a_stray_byte_in_a_text_costs_no_event(tmp_path):
    path = write(tmp_path, many_faults(1))
    path.write_bytes(path.read_bytes().replace(b"SIGKILL", b"SIGK\xffLL"))
    assert [fault.cause for fault in read(tmp_path).current.faults] == ["killed by SIGK\ufffdLL"]


def test_a_folder_past_the_limit_is_refused_unread(tmp_path):
    with open(write(tmp_path, []), "wb") as file:
        file.truncate(reader.MAX_FOLDER_BYTES + 1)
    with pytest.raises(ConfigurationError, match="the limit is 1,073,741,824"):
        read(tmp_path)


def test_heartbeats_are_thinned_and_the_newest_is_kept(tmp_path):
    write(tmp_path, [event(10 * step, "progress", step=step) for step in range(10_000)])
    launch = read(tmp_path).current
    assert len(launch.progress) <= 2001
    assert launch.step == 9999


_slot = st.integers(0, 3)
_text = st.text(st.characters(exclude_categories=()), max_size=8)
_seconds = st.floats(-100, 100)
_anything = st.one_of(st.none(), st.integers(), st.floats(), _text, st.lists(st.integers(), max_size=2))
_plausible = st.fixed_dictionaries(
    {
        "v": st.just(1),
        "time": st.floats(START, START + 100) | st.floats(0, 3e10),
        "event": st.sampled_from(sorted(reader._KNOWN_EVENTS)) | st.sampled_from(["view", "lost"]),
        "replica": _slot,
        "step": st.integers(0, 1 << 61),
        "members": st.lists(_slot, max_size=4),
    },
    optional={"joiners": st.lists(_slot, max_size=2), "hosts": st.lists(_text, max_size=4), "lost_steps": st.integers()}
    | dict.fromkeys(["cause", "host", "path", "function", "stacks"], _text)
    | dict.fromkeys(["seconds", "stall_seconds", "step_seconds"], _seconds)
    | dict.fromkeys(["incarnation", "number", "leader"], _slot),
)
_spoilt = st.builds(
    lambda record, name, value: record | {name: value}, _plausible, st.sampled_from(Event.__struct_fields__), _anything
)
_line = (_plausible | _spoilt).map(lambda record: json.dumps(record).encode()) | st.binary(max_size=20)


@settings(max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(_line, min_size=1, max_size=12), min_size=1, max_size=2))
def test_any_log_is_shown_or_refused_clearly(files):
    with tempfile.TemporaryDirectory() as folder:
        for number, lines in enumerate(files):
            Path(folder, f"{number}.jsonl").write_bytes(b"\n".join(lines))
        try:
            history = read(folder)
        except ConfigurationError as error:
            assert folder in str(error)
            return
    for launch in history.launches:
        assert launch.goodput is None or 0 <= launch.goodput <= 1
        assert all(span.start <= span.end for replica in launch.replicas.values() for span in replica.spans)
        ElementTree.fromstring(render_timeline(launch))
        assert "\x1b" not in status_text(history, launch, START).encode().decode()
        json.dumps([status_data(history, launch), report_data(history)], allow_nan=False)
    render_page(history, "fuzzed").encode()
