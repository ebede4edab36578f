"""The numbers, flags and generators of the training data that are part of a replica's own state."""

from collections.abc import Callable, Iterable, Iterator

from lightning_ft.attributes.records import GENERATORS
from lightning_ft.attributes.walk import Cell
from lightning_ft.data.loading_watch import is_marker


class DataSettings:
    """Leaves out what may stand for an open file, which a replacement has to open for itself."""

    def __init__(self, find: Callable[[], Iterable[Cell]]) -> None:
        self.cells: dict[str, Cell] = {}
        self._find = find
        self._lowered: dict[str, dict[str, type]] = {}
        """For each flag that is False, the types of the attributes beside it."""
        self._unsendable: set[str] = set()

    @property
    def generators(self) -> set[str]:
        return {name for name, cell in self.cells.items() if isinstance(cell.value, GENERATORS)}

    def search(self, *, has_begun: bool) -> None:
        """A number counts only if it was one from the start: one that takes the place of None may be a descriptor."""
        self._sort_flags()
        for cell in self._find():
            if not has_begun or cell.name in self.cells or isinstance(cell.value, GENERATORS):
                self.cells[cell.name] = cell
                self._lowered.pop(cell.name, None)
                if cell.value is False:
                    self._lowered[cell.name] = _types_beside(cell)

    def now(self) -> Iterator[Cell]:
        self._sort_flags()
        for name, cell in self.cells.items():
            is_there = cell.key in cell.holder if isinstance(cell.holder, dict) else cell.key < len(cell.holder)
            if is_there and not is_marker(cell):
                yield cell._replace(value=cell.holder[cell.key], is_opened=name in self._unsendable)

    def _sort_flags(self) -> None:
        """One that a hook has raised together with a new object may stand for that object."""
        for name, types in list(self._lowered.items()):
            cell = self.cells[name]
            if cell.holder.get(cell.key, False) is not False:
                del self._lowered[name]
                if _types_beside(cell) != types:
                    self._unsendable.add(name)


def _types_beside(cell: Cell) -> dict[str, type]:
    return {key: type(value) for key, value in cell.holder.items() if type(value) not in (int, float, bool)}
