"""Requests to S3 through s3fs, each with retries and a deadline.

A client has an event loop, a thread and connections of its own, which end with it. fsspec's shared loop and cached
file systems would outlive it, and replicas are forked from the process that calls `latest_snapshot`.
"""

import asyncio
import errno
import random
import threading
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import aiohttp
import s3fs
from aiobotocore.session import AioSession
from botocore import exceptions, loaders

T = TypeVar("T")

PATIENCE_S = 60.0
"""How long one request may take, with all its retries."""
_LONGEST_PAUSE_S = 5.0
_CLOSE_S = 5.0
_AT_ONCE = 4

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "ConditionalRequestConflict", "OperationAborted", "IncompleteBody"}
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.IncompleteReadError,
    aiohttp.ClientError,
    asyncio.TimeoutError,
    ConnectionError,
    *s3fs.core.S3_RETRYABLE_ERRORS,
)
# Shared, because parsing the description of S3's interface holds the GIL for longer than all the rest of a write.
_MODELS = loaders.create_loader()
_JITTER = random.SystemRandom()  # not `random`'s own, which is the training's


class Refused(OSError):
    """The server answered, and asking again would not change its answer."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(f"{code} ({message})")
        self.status, self.code = status, code


class Client:
    def __init__(self, bucket: str, loop: asyncio.AbstractEventLoop) -> None:
        self._bucket = bucket
        self._loop = loop
        self._fs: s3fs.S3FileSystem | None = None
        self._s3: Any = None

    def call(self, method: str, **arguments: Any) -> dict[str, Any]:
        return self.run(self.request(method, **arguments))

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Needs no deadline of its own, as long as the work waits for nothing but `request`."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def run_each(self, works: Iterable[Coroutine[Any, Any, T]]) -> Iterator[T]:
        """Runs a few at a time, and yields their results in order."""
        running = []
        try:
            for work in works:
                running.append(asyncio.run_coroutine_threadsafe(work, self._loop))
                if len(running) == _AT_ONCE:
                    yield running.pop(0).result()
            while running:
                yield running.pop(0).result()
        finally:
            for future in running:
                future.cancel()

    async def request(self, method: str, **arguments: Any) -> dict[str, Any]:
        """One of botocore's S3 calls on the bucket. A reply's `Body` is bytes."""
        deadline, pause, cause = self._loop.time() + PATIENCE_S, 0.1, "no answer"
        while (left := deadline - self._loop.time()) > 0:
            try:
                return await asyncio.wait_for(self._attempt(method, arguments), left)
            except Exception as error:
                _raise_unless_transient(error)
                cause = str(error) or cause
            await asyncio.sleep(min(pause * _JITTER.uniform(0.5, 1), deadline - self._loop.time()))
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        raise TimeoutError(errno.ETIMEDOUT, f"the object store did not serve {method} within {PATIENCE_S:g} s: {cause}")

    async def close(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        if self._s3 is not None:
            await self._s3.close()
        await self._loop.shutdown_default_executor()

    async def _attempt(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._fs is None:
            self._fs = s3fs.S3FileSystem(asynchronous=True, skip_instance_cache=True, cache_regions=False)
            self._fs.retries = 1
            if self._fs.session is None:
                self._fs.session = AioSession(**self._fs.kwargs)
                self._fs.session.register_component("data_loader", _MODELS)
        if self._s3 is None:
            self._s3 = await self._fs.set_session()
        # The underscore marks fsspec's coroutines. The extra arguments are the user's, such as encryption settings.
        reply = await self._fs._call_s3(method, self._fs.req_kw, Bucket=self._bucket, **arguments)
        if "Body" in reply:
            async with (body := reply["Body"]):
                reply["Body"] = await body.read()
        return reply


@contextmanager
def connect(bucket: str) -> Iterator[Client]:
    loop = asyncio.new_event_loop()
    # A thread, because a notebook's own is running a loop already.
    thread = threading.Thread(target=loop.run_forever, name="lightning-ft-s3", daemon=True)
    thread.start()
    client = Client(bucket, loop)
    try:
        yield client
    finally:
        with suppress(Exception):  # all has been answered or given up by now
            asyncio.run_coroutine_threadsafe(client.close(), loop).result(_CLOSE_S)
        loop.call_soon_threadsafe(loop.stop)
        thread.join(_CLOSE_S)
        if not thread.is_alive():
            loop.close()


def _raise_unless_transient(error: Exception) -> None:
    # s3fs turns the server's answers into OSErrors, and keeps the original as the cause.
    answer = next((it for it in (error, error.__cause__) if isinstance(it, exceptions.ClientError)), None)
    if answer is not None:
        status = answer.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        details = answer.response.get("Error", {})
        if status not in _TRANSIENT_STATUSES and details.get("Code") not in _TRANSIENT_CODES:
            raise Refused(status, details.get("Code") or str(status), details.get("Message", "")) from error
    elif not isinstance(error, _TRANSIENT_ERRORS) or isinstance(error, exceptions.SSLError):
        raise OSError(f"{type(error).__name__}: {error}") from error
