"""Lookup and pruning in folders damaged at random, and whatever may stand where a snapshot's metadata should."""

import os
import tempfile
from pathlib import Path

import pytest
import xxhash
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lightning_ft import ConfigurationError, Snapshot, SnapshotError
from lightning_ft.snapshots import SnapshotFolder
from lightning_ft.snapshots.format import MAX_DIGITS, MAX_RUN_LENGTH, Entry, Label, file_name, is_newer_format

pytestmark = pytest.mark.filterwarnings("ignore:Passing over")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

CONTENT = b"the content of a snapshot"
CHECKSUM = xxhash.xxh3_64_hexdigest(CONTENT)


def link_to_a_whole_file(path):
    path.with_name("elsewhere").write_bytes(CONTENT)
    path.symlink_to("elsewhere")


WHOLE = {"whole": lambda path: path.write_bytes(CONTENT), "linked": link_to_a_whole_file}
DAMAGED = {
    "empty": Path.touch,
    "torn": lambda path: path.write_bytes(CONTENT[:-1]),
    "changed": lambda path: path.write_bytes(CONTENT.upper()),
}
NOT_FILES = {
    "folder": Path.mkdir,
    "pipe": os.mkfifo,
    "dangling link": lambda path: path.symlink_to("nowhere"),
    "link to itself": lambda path: path.symlink_to(path.name),
    "renamed": lambda path: path.with_suffix(".bak").write_bytes(CONTENT),
}
FATES = WHOLE | DAMAGED | NOT_FILES

steps, few, runs = st.sampled_from([0, 9, 10, 99_999_999, 100_000_000]), st.integers(0, 2), st.sampled_from("ab")
plans = st.dictionaries(st.builds(Label, steps, few, few, few, runs), st.sampled_from(list(FATES)), max_size=8)


def build(root, plan):
    for label, fate in plan.items():
        FATES[fate](Path(root, file_name(label, CHECKSUM)))
    return SnapshotFolder(root)


def age(label):
    return label.step, label.generation, label.revision, label.attempt, label.run


@seeded
@given(plans, st.none() | runs, few)
def test_lookup_finds_the_newest_whole_file_and_changes_nothing(plan, run, min_generation):
    whole = [label for label, fate in plan.items() if fate in WHOLE]
    wanted = [label for label in whole if run in (None, label.run) and label.generation >= min_generation]
    with tempfile.TemporaryDirectory() as root:
        folder = build(root, plan)
        before = sorted(os.listdir(root))

        found = folder.latest(run, min_generation)

        assert (found and found.label) == max(wanted, key=age, default=None)
        verdicts = {finding.entry.label: finding.damage is None for finding in folder.survey(verify=True)}
        assert verdicts == {label: fate in WHOLE for label, fate in plan.items() if fate not in NOT_FILES}
        assert sorted(os.listdir(root)) == before


@seeded
@given(plans, steps, few, st.integers(1, 3))
def test_a_write_keeps_enough_whole_steps_and_all_that_it_does_not_supersede(plan, step, generation, keep):
    with tempfile.TemporaryDirectory() as root:
        folder = build(root, plan)
        before = set(os.listdir(root))

        folder.write({}, run="a", generation=generation, step=step, revision=2, keep=keep)

        older = {label for label in plan if label.run == "a" and label.step <= step and label.generation <= generation}
        assert before - set(os.listdir(root)) <= {file_name(label, CHECKSUM) for label in older}
        had = {step} | {label.step for label in older if plan[label] in WHOLE}
        left = [finding.entry for finding in folder.survey(verify=True) if finding.damage is None]
        has = [it.step for it in left if it.run == "a" and it.step <= step and it.generation <= generation]
        assert has == sorted(had, reverse=True)[:keep]


NAME = file_name(Label(100, 2, 1, 0, "9f3c2a1b"), CHECKSUM)
insertions = st.text(max_size=4) | st.sampled_from(["9" * 30, "9" * 5000, "-", ".ft2", "\n", "/../", "\u0663"])


@seeded
@given(st.integers(0, len(NAME)), st.integers(0, 4), insertions)
@example(len(NAME) - len(".ckpt"), 0, "9" * 5000)
def test_any_name_is_a_snapshots_within_the_limits_or_is_not_one(position, removed, inserted):
    name = NAME[:position] + inserted + NAME[position + removed :]
    if entry := Entry.parse(name, name):
        assert not is_newer_format(name) and name.isascii() and len(name) <= 255
        assert Entry.parse(file_name(entry.label, entry.checksum), name).label == entry.label
    else:
        assert name != NAME and is_newer_format(name) in (True, False)


def test_the_longest_name_can_be_written_and_a_longer_one_is_refused(tmp_path):
    folder, most = SnapshotFolder(tmp_path), 10**MAX_DIGITS - 1
    longest = {"run": "r" * MAX_RUN_LENGTH, "generation": most, "step": most, "revision": most}
    assert folder.write({}, keep=1, **longest) == folder.latest().path
    for field, value in longest.items():
        with pytest.raises(SnapshotError, match="Cannot name"):
            folder.write({}, keep=1, **longest | {field: value + (1 if value == most else "r")})


junk = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=70) | st.lists(st.none(), max_size=1)
STATE = {"run": "9f3c2a1b", "generation": 1, "last_step": 6, "revision": 0}


@seeded
@given(
    st.dictionaries(st.sampled_from(list(STATE)), junk, max_size=2), st.sets(st.sampled_from(list(STATE)), max_size=1)
)
@example({"run": "../up"}, set())
@example({"run": "a\n"}, set())
def test_the_callbacks_stored_state_is_usable_or_refused(changes, missing):
    snapshot = Snapshot("unused")
    try:
        snapshot.load_state_dict({key: value for key, value in (STATE | changes).items() if key not in missing})
    except SnapshotError as error:
        assert any(key in str(error) for key in changes.keys() | missing)
    else:
        state = snapshot.state_dict()
        label = Label(state["last_step"], state["generation"], state["revision"], 0, state["run"] or "fresh")
        assert Label.parse(label.stem) == label


@seeded
@given(st.sampled_from(["s3://", "S3:/", "s3a://bucket/"]), st.text("ab/.:?@ é\n\0\udc80", max_size=8))
@example("s3://", "key:secret@bucket/run")
@example("s3://bucket/", "a" * 10_000)
def test_any_url_means_what_it_means_to_fsspec_or_is_refused(start, rest):
    s3fs = pytest.importorskip("s3fs")
    try:
        url = SnapshotFolder(start + rest).path
    except ConfigurationError as error:
        assert "dirpath=" in str(error) and "secret" not in str(error) and len(str(error)) < 400
    else:
        assert SnapshotFolder(url).path == url
        assert f"s3://{s3fs.S3FileSystem._strip_protocol(url)}" == url
