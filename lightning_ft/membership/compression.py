"""Records are short and mostly names, which zlib can only spare if it has seen them before. So it is shown a sample."""

import zlib

import msgspec

from lightning_ft.membership.records import ControllerRecord, Host, Machine, RunSpec, Start
from lightning_ft.membership.views import ReplicaId, Report, SlotStatus

_USUAL_OPTIONS = {
    "the trainer's function": "fit",
    "max_epochs": "None",
    "max_steps": "-1",
    "accumulate_grad_batches": "1",
    "precision": "32-true",
    "min_replicas": "1",
    "init_sync": "auto",
    "batch_policy": "auto",
    "heartbeat_timeout": "5.0",
    "verify_every": "None",
    "reduction": "native",
    "accelerator": "cuda",
    "process_group_backend": "nccl",
}
"""Others only take more bytes."""


def _sample() -> bytes:
    spec, host = RunSpec(1, 1, 0, True, True, tuple(_USUAL_OPTIONS.items())), Host("", "", "", 0, 0)
    statuses = tuple(SlotStatus(ReplicaId(0, 0), True, True, report) for report in (Report(0, True, 0, False), None))
    machine = Machine(host, spec, "", 1, 0, statuses, True, start=Start(0), holds=True, keeps=True, step=1, beat=1)
    return msgspec.msgpack.encode([ControllerRecord("", spec, "", 0, True, b""), machine])


_SAMPLE = _sample()
"""Part of the protocol: a machine with another cannot read this one's records."""


def compress(data: bytes) -> bytes:
    compressor = zlib.compressobj(1, zdict=_SAMPLE)
    return compressor.compress(data) + compressor.flush()


def decompress(data: bytes, most_bytes: int) -> bytes:
    return zlib.decompressobj(zdict=_SAMPLE).decompress(data, most_bytes)
