"""The fine-tuning example: always on a tiny random GPT-2, and on the real one if LIGHTNING_FT_TEST_HUB=1."""

import os
import re
import shutil
from pathlib import Path

import pytest

from examples.mingpt.errors import BadInput
from examples.mingpt.report import weights_sha256
from tests.examples.conftest import TEXT
from tests.harness import read_events
from tests.programs import run_python

transformers = pytest.importorskip("transformers")
finetune = pytest.importorskip("examples.distilgpt2.finetune")

TINY = ("--data.path=text.txt", "--model=./tiny", "--block-size=16", "--steps=8")


@pytest.fixture
def workspace(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    from tokenizers.pre_tokenizers import ByteLevel

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    vocabulary = {token: index for index, token in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("tiny")
    shape = {"n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, **shape)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    return tmp_path


def last_hash(stdout: str) -> str:
    match = re.fullmatch(r"weights sha256: ([0-9a-f]{64})", stdout.splitlines()[-1])
    assert match, stdout
    return match[1]


def saved_hash(folder: str) -> str:
    return weights_sha256(transformers.AutoModelForCausalLM.from_pretrained(folder))


def test_a_kill_and_a_resume_change_nothing(workspace: Path, capfd: pytest.CaptureFixture[str]) -> None:
    def run_here(*arguments: str) -> str:
        finetune.finetune(finetune.parse([*TINY, *arguments]))
        return capfd.readouterr().out

    plain = last_hash(run_here("--run-dir=plain"))
    assert saved_hash("plain/model") == plain != saved_hash("tiny")

    killed = run_python(workspace, finetune.__file__, *TINY, "--run-dir=killed", "--kill-at=3")
    assert [event["replica"] for event in read_events("killed", "lost")] == [0]
    assert last_hash(killed.stdout) == plain

    run_here("--run-dir=resumed", "--steps=5")
    for step in (5, 8):
        stdout = run_here("--run-dir=resumed")
        assert f"resuming from step {step}" in stdout and last_hash(stdout) == plain
    with pytest.raises(BadInput, match="learning_rate changed"):
        run_here("--run-dir=resumed", "--learning-rate=0.1")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--data.path=absent.txt", "does not exist"),
        ("--data.path=short.txt", "too short"),
        ("--block-size=33", "at most 32 tokens"),
        ("--model=.", "cannot load"),
    ],
)
def test_bad_input_is_explained(workspace: Path, argument: str, message: str) -> None:
    (workspace / "short.txt").write_text("Hello.")
    with pytest.raises(BadInput, match=message):
        finetune.finetune(finetune.parse([*TINY, argument]))


@pytest.mark.skipif(os.environ.get("LIGHTNING_FT_TEST_HUB") != "1", reason="set LIGHTNING_FT_TEST_HUB=1 to download")
@pytest.mark.timeout(600)
def test_distilgpt2_gives_the_same_hash_through_a_kill(workspace: Path) -> None:
    def run(*arguments: str) -> tuple[str, int]:
        options = ("--data.path=text.txt", "--steps=3", "--block-size=16", "--run-dir=run")
        try:
            stdout = run_python(workspace, finetune.__file__, *options, *arguments).stdout
            return last_hash(stdout), len(read_events("run", "lost"))
        finally:
            shutil.rmtree("run", ignore_errors=True)  # 1.3 GB

    plain, losses = run()
    assert losses == 0
    assert run("--kill-at=1") == (plain, 1)
