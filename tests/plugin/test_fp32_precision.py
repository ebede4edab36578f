"""Torch's settings of TF32 reach the replicas, whichever of its two interfaces has made them."""

import itertools
import multiprocessing

import torch

from lightning_ft.plugin.launch.fp32_precision import Fp32Precision
from tests.plugin.test_scripts import write
from tests.programs import run_python

NODES = ["", ".cuda.matmul", ".cudnn", ".cudnn.conv", ".cudnn.rnn", ".mkldnn", ".mkldnn.matmul", ".mkldnn.conv"]
GETTERS = [f"torch.backends{node}.fp32_precision" for node in NODES] + [
    "torch.get_float32_matmul_precision()",
    "torch.backends.cuda.matmul.allow_tf32",
    "torch.backends.cudnn.allow_tf32",
]
SETTERS = [
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.cudnn.fp32_precision = 'ieee'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "torch.set_float32_matmul_precision('high')",
    "torch.backends.cudnn.allow_tf32 = False",
]


def answers():
    def answer(getter):
        try:
            return eval(getter, {"torch": torch})
        except RuntimeError:
            return "it raises"

    return {getter: answer(getter) for getter in GETTERS}


def answers_now_and_later():
    """A value that a node has only from its parent must go on following that."""
    now = answers()
    torch.backends.fp32_precision = "ieee"
    return now, answers()


def set_and_read(setters):
    exec("\n".join(setters))
    before = answers()
    return before, Fp32Precision.read(), answers_now_and_later()


def take_on(settings):
    settings.apply()
    return answers_now_and_later()


def test_every_getter_answers_as_it_did_where_the_settings_were_made():
    programs = [(), *((setter,) for setter in SETTERS), *itertools.permutations(SETTERS, 2)]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as fresh_processes:
        for setters in programs:
            before, settings, expected = fresh_processes.apply(set_and_read, (setters,))
            assert expected[0] == before, setters
            assert fresh_processes.apply(take_on, (settings,)) == expected, setters


MIXED = """
from lightning_ft import FaultTolerantStrategy

def settings():  # which cloudpickle could not send, if it named the modules
    nodes = "cuda.matmul", "cudnn.conv", "cudnn.rnn"
    return [eval(f"torch.backends.{node}.fp32_precision", dict(sys.modules)) for node in nodes]

class Notes(Net):
    def on_train_start(self):
        self.seen = settings()

for method in ("script", "fork", "spawn"):
    trainer = L.Trainer(strategy=FaultTolerantStrategy(start_method=method), **QUIET | {"devices": 1})
    if "RANK" not in os.environ:  # so not where the script runs again
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.rnn.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "tf32"
    trainer.fit(model := Notes())
    assert model.seen == settings() == ["tf32", "none", "tf32"], (method, model.seen, settings())
"""


def test_they_reach_replicas_under_each_start_method(tmp_path):
    run_python(tmp_path, write(tmp_path, MIXED))
