"""Tells which ranks keep the others waiting between the pre-barrier and the end of DDP's set-up.

It only looks on. A roll call of its own would hang a program whose ranks reach one barrier from different places.
"""

import socket
import sys
import threading
import time
import traceback
from collections import defaultdict
from contextlib import closing, suppress
from itertools import count

from lightning_ft.coordinator.store_client import StoreClient
from lightning_ft.events import say
from lightning_ft.transport.pre_barrier import LaunchVariables
from lightning_ft.transport.roll_call import format_ranks

_BEAT_S = 0.5
_SURVEY_S = 2.0
_STORE_TIMEOUT_S = 2.0
_MOST_PLACES = 5
_WAITING_MODULES = ("torch.distributed.", "torch.nn.parallel.distributed")
_WAITS, _THROUGH = "waits", "through"


class StartWatch:
    """Each rank's thread keeps a note in torch's store of where that rank is."""

    def __init__(self, launch: LaunchVariables, prefix: str, patience_s: float) -> None:
        """`prefix` is for its keys. After `patience_s` of waiting, one rank says for whom."""
        self.thread_id = threading.get_ident()
        """Of the thread that does this rank's work. 0 once it is through."""
        self._launch = launch
        self._prefix = prefix
        self._patience_s = patience_s
        self._store = self._connect()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="lightning-ft-start", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self.thread_id == threading.get_ident():  # Otherwise that thread is still stuck, and the last note says so.
            self.thread_id = 0
        self._ended.set()
        self._thread.join(_STORE_TIMEOUT_S)

    def stalled(self) -> str:
        """Sentences on the ranks that neither wait nor are through, if any. It takes a moment to see who is silent."""
        launch, looks = self._launch, []
        keys, deadline = [self._key(rank) for rank in range(launch.size)], time.monotonic() + _SURVEY_S
        # The store may go down meanwhile, with a rank 0 that has come to its own verdict.
        with suppress(OSError), closing(self._connect()) as store:
            while time.monotonic() < deadline:
                looks.append(store.get_many(keys))
                time.sleep(_BEAT_S / 2)
        if not looks:
            if launch.rank == 0 and (place := self._place()) not in (_WAITS, _THROUGH):
                return f"Rank 0 {place}."
            host = "The launcher" if launch.agent_hosts_store else "Rank 0"
            return f"{host} hosts the store at {launch.host}:{launch.port}, and does not answer."
        ranks = defaultdict(list)
        for rank, (first, last) in enumerate(zip(looks[0], looks[-1], strict=True)):
            place = last.decode(errors="replace").partition(" ")[2]
            if rank == launch.rank:
                place = self._place()
            elif first == last and place != _THROUGH:
                place = "does not answer"
            if place not in (_WAITS, _THROUGH):
                ranks[place].append(rank)
        sentences = [f"{'Each of ranks' if r[1:] else 'Rank'} {format_ranks(r)} {place}." for place, r in ranks.items()]
        return " ".join(sentences[:_MOST_PLACES])

    def _beat(self) -> None:
        began = since = time.monotonic()
        with closing(self._store) as store:
            for beat in count():
                has_ended, now = self._ended.wait(_BEAT_S), time.monotonic()
                place = self._place()
                since = since if place == _WAITS else now
                # Rank 0 may not have opened the store yet.
                with suppress(OSError):
                    store.set(self._key(self._launch.rank), f"{beat} {place}".encode(errors="replace"))
                    if now - since >= self._patience_s:
                        waited_s, since = now - since, now
                        if store.add(self._key(f"said/{(now - began) // self._patience_s}"), 1) == 1:
                            threading.Thread(target=self._remark, args=(waited_s,), daemon=True).start()
                if has_ended:
                    return

    def _remark(self, waited_s: float) -> None:
        if (stalled := self.stalled()) and not self._ended.is_set():
            say(f"rank {self._launch.rank} has waited {waited_s:.0f} s for the set-up of others. {stalled}")

    def _place(self) -> str:
        frame = sys._current_frames().get(self.thread_id)
        if frame is None:
            return _THROUGH
        for each, line in traceback.walk_stack(frame):
            module, code = str(each.f_globals.get("__name__")), each.f_code
            if module.startswith(_WAITING_MODULES):
                break
            if module.partition(".")[0] not in sys.stdlib_module_names:
                return f"is in {code.co_name} ({code.co_filename}:{line}) on {socket.gethostname()}"
        return _WAITS

    def _connect(self) -> StoreClient:
        return StoreClient((self._launch.host, self._launch.port), _STORE_TIMEOUT_S)

    def _key(self, name: int | str) -> str:
        return f"{self._prefix}/start/{name}"
