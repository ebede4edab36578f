"""Where a run's keys live in a store that others use too, and for how long."""

ROOT = "lightning_ft/v1/"
RETENTION_S = 7 * 24 * 3600
"""A run's keys go once nobody has written any of them for this long."""

# A TCPStore cannot delete on a condition, and its compare-and-set takes an empty value for an absent one. So a deleted
# key is left empty, and a value starts with a mark. The expiry removes empty keys, and locks each one first.
EMPTY = b""
VALUE_MARK = b"="
LOCKED = b"!"
NEW_KEYS = f"{ROOT}.new"
"""Before torch 2.10 a TCPStore cannot list its keys, so whoever creates one adds a line here for the expiry."""


def run_prefix(run: str) -> str:
    """A run's name holds no "/", so no prefix starts with another."""
    return f"{ROOT}{run}/"


def write_counter(run: str) -> str:
    """The key in a TCPStore that tells the expiry that the run is alive."""
    return f"{ROOT}{run}"
