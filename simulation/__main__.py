"""`python -m simulation --seeds 0:1000` runs schedules, and `--trace SEED` tells the story of one."""

import argparse
import gc
import sys
import time
from collections import Counter

from simulation.world import simulate

_PROGRESS_EVERY = 1000


def _seeds(text: str) -> range:
    first, _, end = text.partition(":")
    if not (first.isdecimal() and end.isdecimal() and int(first) < int(end)):
        raise argparse.ArgumentTypeError(f"expected A:B with A below B, such as 0:1000, not {text!r}")
    return range(int(first), int(end))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--seeds", type=_seeds, metavar="A:B", help="run the seeds from A up to, but not including, B")
    choice.add_argument("--trace", type=int, metavar="SEED", help="print all that happens under this seed")
    parser.add_argument("--sharded", action="store_true", help="with replicas of several workers")
    options = parser.parse_args(arguments)
    if options.seeds:
        return _run_batch(options.seeds, sharded=options.sharded)
    outcome = simulate(options.trace, tracing=True, sharded=options.sharded)
    print(*outcome.trace, sep="\n")
    return outcome.violation is not None


def _run_batch(seeds: range, *, sharded: bool) -> int:
    counts: Counter[str] = Counter()
    sizes: Counter[int] = Counter()
    failing, started = [], time.process_time()
    for done, seed in enumerate(seeds, 1):
        outcome = simulate(seed, sharded=sharded)
        counts.update(outcome.counts)
        sizes[outcome.size] += 1
        if outcome.violation:
            failing.append(seed)
            print(f"seed {seed}: {outcome.violation}", flush=True)
        if done % _PROGRESS_EVERY == 0 or done == len(seeds):
            cost_ms = (time.process_time() - started) / done * 1000
            print(f"{done} of {len(seeds)} schedules, {len(failing)} failing, {cost_ms:.0f} ms each", flush=True)
    print(*(f"{count:9}  {name}" for name, count in sorted(counts.items())), sep="\n")
    print("schedules by slots:", ", ".join(f"{size}: {count}" for size, count in sorted(sizes.items())))
    print("failing seeds:", " ".join(map(str, failing)) or "none")
    return bool(failing)


if __name__ == "__main__":
    gc.freeze()  # Or each full collection would walk all of torch.
    sys.exit(main())
