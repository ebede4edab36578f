"""Catches replicas that have drifted apart without any error."""

from collections import Counter
from collections.abc import Mapping

from lightning_ft.errors import ReplicasDiverged


def odd_ones_out(digests: Mapping[int, object], step: int) -> list[int]:
    """The slots that disagree with the majority. Raises if there is none."""
    winner, votes = Counter(digests.values()).most_common(1)[0]
    if 2 * votes <= len(digests):
        camps = [[slot for slot, own in digests.items() if own == value] for value in dict.fromkeys(digests.values())]
        raise ReplicasDiverged(
            f"At step {step} the replicas hold different weights or learning rates, and no majority agrees: "
            f"{' against '.join(map(str, camps))}. Look for code that changes them on some ranks only, or from a "
            "replica's own batch; then resume from the last snapshot."
        )
    return [slot for slot, own in digests.items() if own != winner]
