"""Has a machine's replicas save the last committed step when no view is coming."""

from lightning_ft.ipc.messages import Abandon
from lightning_ft.membership import last_snapshot
from lightning_ft.membership.records import Offer, Saved
from lightning_ft.settings import Settings
from lightning_ft.supervisor.processes import ReplicaProcess
from lightning_ft.supervisor.system import System
from lightning_ft.supervisor.worker_pool import WorkerPool


class Rescue:
    """Asks one replica after another, until one has saved. They may be a step apart, or in the middle of an update."""

    def __init__(self, system: System, pool: WorkerPool, settings: Settings) -> None:
        self.saved: Saved | None = None
        """The best answer so far."""
        self._system = system
        self._pool = pool
        self._patience_s = settings.stall_timeout
        self._sibling_wait_s = settings.heartbeat_timeout
        self._asked: list[ReplicaProcess] = []
        self._deadline = 0.0
        self._is_over = False

    @property
    def offer(self) -> Offer:
        step = max((process.vitals.step for process in (*self._candidates, *self._asked)), default=-1)
        return Offer(step, self._is_over, self.saved)

    def advance(self, *, only_if_exact: bool = False, sibling_wait_s: float = 0.0) -> bool:
        """Never blocks, so that the supervisor stays in touch. Returns whether it is over."""
        pool, now = self._pool, self._system.now()
        if self._is_over:
            return True
        if self._asked:
            answer = pool.answers.pop(self._asked[-1], None)
            if answer is None and self._asked[-1] in pool.sources and now < self._deadline:
                return False
            if answer and (self.saved is None or answer.merit > self.saved.merit):
                self.saved = answer
        saved_step = self.saved.step if self.saved else -1
        ahead = [each for each in self._candidates if each not in self._asked and each.vitals.step > saved_step]
        if ahead:
            self._asked.append(ahead[0])
            self._deadline = now + self._patience_s + sibling_wait_s
            ahead[0].vitals.stop = True  # An evaluation hears nothing else between its batches.
            ahead[0].send(Abandon(saved_step, only_if_exact, sibling_wait_s if len(ahead) == 1 else 0.0))
        self._is_over = not ahead
        return self._is_over

    def finish(self, tick_s: float) -> Saved | None:
        """Without a controller the machines all save at once, and the rest of a replica may be a little later."""
        pool = self._pool
        while not self.advance(sibling_wait_s=self._sibling_wait_s):
            self._system.sleep(tick_s, pool.processes)
            pool.listen()
            pool.watch(tick_s, training=True)
        return self.saved

    @property
    def _candidates(self) -> list[ReplicaProcess]:
        pool = self._pool
        is_sound = all(last_snapshot.may_follow(failure.error) for failure in pool.failures)
        return pool.sources if is_sound and not pool.done else []
