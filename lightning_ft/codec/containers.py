"""Changes items of a container that others may still refer to."""

import copy
from collections.abc import Mapping
from typing import Any


def with_items(container: Any, changes: Mapping[Any, Any]) -> Any:
    """A copy of the same type, with these items by key or index. Without any, it is the container itself."""
    if not changes:
        return container
    is_tuple = isinstance(container, tuple)
    duplicate = list(container) if is_tuple else copy.copy(container)
    for key, new in changes.items():
        duplicate[key] = new
    return getattr(container, "_make", type(container))(duplicate) if is_tuple else duplicate
