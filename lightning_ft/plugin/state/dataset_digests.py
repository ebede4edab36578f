"""Digests of the arrays and lists that a dataset holds. No sample is loaded, so augmentation has no part in them."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, strided
from torch.utils.data import Dataset

from lightning_ft.transport.digests import fingerprint

_MOST_HASHED_NUMBERS = 1 << 18
_SAMPLED_ITEMS = 64
_MOST_PARTS = 16
_DEEPEST_NESTING = 6


def digests_of(datasets: list[Any]) -> dict[str, str]:
    """By the way to each from its dataset. Of a large one, evenly spaced parts count."""
    digests = {}
    for index, dataset in enumerate(datasets):
        with suppress(Exception):  # An array of a kind that cannot be indexed is left out.
            for path, sample in _samples(f"dataset {index}" if index else "dataset", dataset, _DEEPEST_NESTING):
                digests[path] = fingerprint(sample)
    return {path: digest for path, digest in digests.items() if digest}


def _samples(path: str, value: Any, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(value, Tensor | np.ndarray):
        yield path, _sample_of(value, 1)
    elif type(value) in (list, tuple) and not (len(value) <= _MOST_PARTS and all(map(_is_bulk, value))):
        yield path, [_sample_of(item, _SAMPLED_ITEMS) for item in _spread(value)]
    elif type(value) is str and len(value) > _MOST_HASHED_NUMBERS >> 6:  # a corpus, and no setting
        yield path, value[:: len(value) // _MOST_HASHED_NUMBERS + 1]
    elif depth:
        for step, part in _parts(value, is_root=depth == _DEEPEST_NESTING):
            yield from _samples(path + step, part, depth - 1)


def _parts(value: Any, *, is_root: bool) -> list[tuple[str, object]]:
    if type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        return [(f"[{key!r}]", part) for key, part in items] if len(value) <= _MOST_PARTS else []
    attributes = getattr(value, "__dict__", {}) if is_root or isinstance(value, Dataset) else {}
    # A list of settings, such as transforms or hosts, is told from data by being short.
    return [(f".{key}", part) for key, part in attributes.items() if not _is_short_list(part)]


def _is_bulk(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | Dataset)


def _is_short_list(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) <= _MOST_PARTS and not all(map(_is_bulk, value))


def _spread(items: Any) -> Any:
    return items[:: len(items) // _SAMPLED_ITEMS + 1]


def _sample_of(value: Any, share: int) -> object:
    """`share`: among how many the room is divided."""
    if isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.layout == strided and not value.is_nested):
        # Each number of a mapped file may cost a read from the disk.
        size, room = int(np.prod(value.shape)), _MOST_HASHED_NUMBERS // share
        if size > room:
            stride = size * share // (4 * _SAMPLED_ITEMS) | 1  # An even one may stay in one column.
            value = value[np.unravel_index(np.arange(0, size, stride), value.shape)]
        if isinstance(value, np.ndarray):
            if value.dtype.names:
                return [_sample_of(value[name], share) for name in value.dtype.names]
            # The bytes of these are addresses or padding, which differ from one start to the next.
            is_indirect = value.dtype.hasobject or value.dtype.kind == "U"
            return _sample_of(value.ravel().tolist(), share) if is_indirect else value.tobytes()
        return None if value.is_meta else value.cpu()
    if isinstance(value, str | os.PathLike):
        return os.path.basename(value)  # The same files may be mounted elsewhere.
    if type(value) in (list, tuple, dict) and share <= _SAMPLED_ITEMS**2:
        parts = list(value.values()) if type(value) is dict else value
        return [_sample_of(part, share * _SAMPLED_ITEMS) for part in _spread(parts)]
    return repr(float(value)) if isinstance(value, int | float | np.integer | np.floating) else None
