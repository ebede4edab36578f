"""Gradients are summed while the backward pass goes on, and that changes no bit."""

import functools
import gc
import signal
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_ft import Fault, FaultInjector
from lightning_ft.transport import buckets
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.reduction import Reducer
from lightning_ft.transport.totals import Totals
from tests.harness import AwaitReplacements, Once, assert_bit_equal, fit, wait_until

SMALL_FLATS = {"cpu": 1 << 10, "cuda": 1 << 10}
NO_OVERLAP = {"cpu": 1 << 40, "cuda": 1 << 40}


class Watch:
    """Holds replica 1's backward passes before the first layer, until all that they have filled has been summed."""

    def __init__(self, monkeypatch):
        self.filled, self.summed, self.before_sum = set(), set(), lambda: None
        self.spared, self.is_held = 0, False
        early_job, reserve_early = Totals.early_job, Totals.reserve_early

        def watched(totals, own, holdings, factors):
            def job(channel):
                self.before_sum()
                early_job(totals, own, holdings, factors)(channel)
                self.summed |= factors.keys()

            return job

        monkeypatch.setattr(Totals, "reserve_early", lambda *a: self.filled.add(a[1]) or reserve_early(*a))
        monkeypatch.setattr(Totals, "early_job", watched)
        monkeypatch.setattr(buckets, "FULL_BYTES", SMALL_FLATS)
        monkeypatch.setattr(buckets, "_LARGE_BYTES", 1 << 11)

    def hold(self, module, stream):
        def wait(_):
            if self.filled:
                self.is_held = True
                wait_until(lambda: len(self.filled - self.summed) <= self.spared, timeout=30)
                (Path(trainer.default_root_dir) / f"overlapped-{trainer.global_step}").touch()

        trainer, self.filled, self.summed = module.trainer, set(), set()
        if self.holds and trainer.global_step in module.held_steps:
            stream.register_hook(wait)


watch = None


@pytest.fixture
def overlapping(monkeypatch):
    def begin():
        monkeypatch.setitem(globals(), "watch", Watch(monkeypatch))
        return watch

    monkeypatch.setattr(buckets, "FULL_BYTES", NO_OVERLAP)
    return begin


class Deep(LightningModule):
    """Its weights of 4 KB are flat tensors by themselves, and those of 1 KB are packed."""

    def __init__(self, held_steps=range(100)):
        super().__init__()
        self.first, self.head = nn.Linear(6, 16), nn.Linear(16, 2)
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in [(16, 16), (16, 16), (16, 64), (64, 16), (16, 16)])
        self.held_steps = held_steps

    def training_step(self, batch, batch_idx):
        stream = self.first(batch[0])
        if watch is not None:
            watch.hold(self, stream)
        return nn.functional.cross_entropy(self.head(self.body(stream, batch)), batch[1])

    def body(self, stream, batch):
        return functools.reduce(lambda stream, layer: layer(stream).tanh(), self.layers, stream)

    def configure_optimizers(self):
        if watch is not None:
            watch.holds = self.global_rank == 1
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Branching(Deep):
    """Which layers are used, and in what order their gradients arrive, differs between the replicas."""

    def body(self, stream, batch):
        for number in ([0, 1, 2, 3], [2, 3, 1, 0, 4], [2, 3, 4])[int(batch[2][0]) % 3]:
            stream = self.layers[number](stream).tanh()
        return stream


class Reentrant(Deep):
    """Each segment's backward pass adds to the gradients that the one before has left."""

    def body(self, stream, batch):
        for _ in range(2):
            stream = checkpoint(super().body, stream, batch, use_reentrant=True)
        return stream


class Editing(Deep):
    def backward(self, loss, *args, **kwargs):
        kept = []
        hook = self.layers[1].weight.register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad))
        loss.backward()
        hook.remove()
        # In steps of their own, since a flat tensor that has once changed is not summed early again.
        step = self.trainer.global_step
        if step == 0:
            self.layers[3].weight.grad.data.mul_(2)
        elif step == 1:
            self.layers[4].weight.grad.data.neg_()
            self.layers[2].weight.grad = self.layers[2].weight.grad * 3
        else:
            kept[0].mul_(5)


class Talking(Deep):
    def body(self, stream, batch):
        def mean_of_all(gradient):
            dist.all_reduce(total := gradient.sum())
            return gradient + total / 100

        stream = super().body(stream, batch)
        stream = self.layers[0](stream)
        stream.register_hook(mean_of_all)
        return self.layers[4](stream)


class Manual(Deep):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for _ in range(2):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()


def overlapped(run):
    return {int(file.name.split("-")[1]) for file in run.root.glob("overlapped-*")}


def run(root, model, **options):
    return fit(root, model, val=False, **{"max_epochs": 1, "gradient_clip_val": None} | options)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Deep, {}),
        (Deep, {"devices": 2, "strategy": {"reduction": "native"}, "accumulate_grad_batches": 1}),
        (functools.partial(Branching, held_steps=()), {"accumulate_grad_batches": 1}),
        (functools.partial(Reentrant, held_steps=[0]), {}),
        (functools.partial(Editing, held_steps=[0, 1]), {}),
        (functools.partial(Talking, held_steps=()), {}),
        (Manual, {"accumulate_grad_batches": 1}),
    ],
    ids=["plain", "native", "unused", "reentrant", "edited", "collective", "manual"],
)
def test_the_bits_are_those_of_a_sum_after_the_backward_pass(tmp_path, overlapping, model, options):
    after = run(tmp_path / "after", model, **options)
    overlapping()
    during = run(tmp_path / "during", model, **options)
    assert_bit_equal(during, after)
    assert bool(overlapped(during)) == bool(during.model.held_steps)


@pytest.mark.parametrize(("policy", "accumulates"), [("fixed", 1), ("fixed", 2), ("elastic", 1)])
def test_a_lost_replicas_batches_overlap_too(tmp_path, overlapping, policy, accumulates):
    def short(folder):
        strategy, lost = {"batch_policy": policy, "max_respawns": 0}, FaultInjector([Fault(replica=2, step=0)])
        model = functools.partial(Deep, held_steps=range(1, 8))
        return run(tmp_path / folder, model, strategy=strategy, callbacks=[lost], accumulate_grad_batches=accumulates)

    after = short("after")
    overlapping().spared = 1  # A survivor with parked gradients leaves out its largest flat tensor.
    during = short("during")
    assert_bit_equal(during, after)
    assert overlapped(during) >= set(range(1, 8 // accumulates))


def test_a_flat_tensor_that_one_leaves_for_later_holds_up_no_other(tmp_path, overlapping):
    """Replica 0 votes with only the largest, against all that replica 1 will have, which has parked gradients."""

    class Uneven(Deep):
        def body(self, stream, batch):
            for number, layer in enumerate(self.layers):
                if number == 2 and not watch.holds and self.global_step == 1:
                    stream.register_hook(self.pause)
                stream = layer(stream).tanh()
            return stream

        def pause(self, _):
            wait_until(lambda: len(watch.filled - watch.summed) == 1, timeout=30)

        def on_train_batch_start(self, *_):
            if watch.holds and self.global_step == 1:
                watch.before_sum = lambda: wait_until(lambda: watch.is_held, timeout=30)

    overlapping()
    options = {"strategy": {"max_respawns": 0}, "callbacks": [FaultInjector([Fault(replica=2, step=0)])]}
    model = functools.partial(Uneven, held_steps=[1])
    assert overlapped(run(tmp_path, model, accumulate_grad_batches=1, max_steps=2, **options)) == {1}


def test_a_joiner_agrees_that_freezing_has_left_too_little_to_overlap(tmp_path, overlapping):
    class Freezes(Deep):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 3:
                self.layers.requires_grad_(False)

    overlapping()
    options = {"callbacks": [FaultInjector([Fault(1, 1)]), AwaitReplacements(2)], "accumulate_grad_batches": 1}
    struck = run(tmp_path, functools.partial(Freezes, held_steps=()), max_steps=5, **options)
    assert (len(struck.events("lost")), len(struck.events("healed")), struck.trainer.global_step) == (1, 1, 5)


def test_nothing_is_summed_before_the_device_has_computed_it(tmp_path, overlapping, monkeypatch):
    asked = threading.Semaphore(0)

    class Behind(Deep):
        def on_before_backward(self, loss):
            self.first.weight.register_hook(self.let_it_ask)

        def let_it_ask(self, _):
            assert all(asked.acquire(timeout=30) for _ in range(5))

    overlapping().before_sum = lambda: pytest.fail("a sum has begun")
    monkeypatch.setattr(GradientBackend, "mark", lambda _: lambda: bool(asked.release()))
    assert not run(tmp_path, functools.partial(Behind, held_steps=()), max_steps=1, accumulate_grad_batches=1).events(
        "lost"
    )


@pytest.mark.parametrize("policy", ["fixed", "wait"])
def test_a_kill_in_the_middle_of_an_early_sum_changes_no_bit(tmp_path, overlapping, policy):
    healthy, once = run(tmp_path / "healthy", Deep), Once(tmp_path)

    def before(trainer, module):
        overlapping().before_sum = lambda: watch.holds and trainer.global_step == 1 and once.kill(signal.SIGKILL)

    options = {"callbacks": [AwaitReplacements(2)], "strategy": {"batch_policy": policy}}
    struck = run(tmp_path / "struck", Deep, before=before, **options)
    assert len(struck.events("healed")) == 1
    assert_bit_equal(struck, healthy)


def test_an_earlier_views_sums_are_freed_without_the_garbage_collector(tmp_path, overlapping, monkeypatch):
    """Each is as large as the gradients, and a full collection may be hours away."""
    reducers, initialise = weakref.WeakSet(), Reducer.__init__
    monkeypatch.setattr(Reducer, "__init__", lambda own, *a, **k: reducers.add(own) or initialise(own, *a, **k))

    class Counts(Deep):
        def on_train_start(self):
            gc.disable()

        def on_train_end(self):
            # A broken group's thread lets go of its last job in its own time.
            wait_until(lambda: len(reducers) == 1, timeout=10)

    overlapping()
    options = {"callbacks": [FaultInjector([Fault(1, 2)]), AwaitReplacements(3)], "accumulate_grad_batches": 1}
    struck = run(tmp_path, functools.partial(Counts, held_steps=()), max_steps=6, **options)
    assert (len(struck.events("lost")), len(struck.events("healed"))) == (1, 1)
