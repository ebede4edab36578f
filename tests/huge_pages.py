"""A fork copies one entry for each page of its parent's, and its exit frees them. Huge pages make those few."""

import ctypes
import sys
from pathlib import Path

_HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25


def move_to_huge_pages():
    """This process's anonymous memory, until it is next written to beside a fork. Linux before 6.1 declines."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, _, _, _, *name = line.split()
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            # One by one, so that one that the kernel declines costs no other.
            for page in range(-(-start // _HUGE_PAGE_BYTES), end // _HUGE_PAGE_BYTES):
                madvise(page * _HUGE_PAGE_BYTES, _HUGE_PAGE_BYTES, _MADV_COLLAPSE)
