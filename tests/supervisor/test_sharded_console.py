"""What the supervisor says and logs when a replica has several workers."""

from lightning_ft import Fault, FaultInjector, Snapshot
from lightning_ft.report.launches import history_of
from lightning_ft.report.reader import LogFolder
from tests.sharding.programs import fit


def losses(run, console):
    (launch,) = history_of(LogFolder(run.root).read(), 0.0).launches
    assert len(launch.faults) == 1 and "healed from them" not in console
    return [(event["replica"], event.get("dismissed")) for event in run.events("lost")]


def test_a_sibling_is_dismissed_when_the_others_take_over(tmp_path, capfd):
    options = {"strategy": {"batch_policy": "fixed", "max_respawns": 0}, "max_steps": 3, "limit_val_batches": 0}
    run = fit(tmp_path, callbacks=[FaultInjector([Fault(3, 2)])], **options)
    console = capfd.readouterr().err
    assert "worker 3 of replica 1 lost (killed by SIGKILL) and is not replaced (max_respawns); going on with" in console
    assert "going on with 1 of 2 replicas" in console and "replica 1 is not whole, so its other workers" in console
    assert losses(run, console) == [(3, None), (2, "sibling")]


def test_a_single_replica_starts_again(tmp_path, capfd):
    callbacks = [FaultInjector([Fault(1, 2)]), Snapshot(tmp_path / "snapshots")]
    run = fit(tmp_path, replicas=1, callbacks=callbacks, max_steps=3, limit_val_batches=0)
    console = capfd.readouterr().err
    assert "worker 1 of replica 0 lost (killed by SIGKILL); a part of the model has no holder left" in console
    assert losses(run, console) == [(1, None), (0, "restart")]
