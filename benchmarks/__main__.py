"""Measures lightning_ft beside its peers, and prints each figure with its target. It needs an idle Linux machine."""

import os

# Before torch is imported. One thread a replica, loopback only, and no DNS query when a TCPStore client connects.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0")

import argparse
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from benchmarks import efforts, suite, tables
from benchmarks.findings import Results
from benchmarks.peers.jobs import PEERS_VARIABLE

_REPOSITORY = Path(__file__).resolve().parent.parent


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:12} {measure.__doc__}" for name, measure in suite.MEASURES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"measures:\n{listing}\n\nExit status: 0 no target missed, 1 a measure failed, 3 a target was missed.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", dest="effort", action="store_const", const=efforts.QUICK, help="fewer, shorter runs")
    size.add_argument("--smoke", dest="effort", action="store_const", const=efforts.SMOKE, help="only see that it runs")
    parser.set_defaults(effort=efforts.FULL)
    parser.add_argument(
        "--only",
        nargs="+",
        action="extend",
        choices=suite.MEASURES,
        metavar="NAME",
        help="run these measures, and keep the others' stored results",
    )
    parser.add_argument("--out", type=Path, help="the folder for results (default: runs/benchmarks/full, or quick)")
    parser.add_argument(
        "--peers", type=Path, default=Path(sys.prefix, "peers"), help="where torchft is (default: %(default)s)"
    )
    parser.add_argument("--markdown", action="store_true", help="run nothing; print the stored results as Markdown")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    effort = arguments.effort
    folder = arguments.out or Path("runs", "benchmarks", effort.name)
    results = Results(effort.name, suite.describe_machine(), {})
    try:
        if arguments.markdown:
            print(tables.markdown(suite.load(folder)), end="")
            return 0
        if arguments.only and (folder / "results.json").exists():
            stored = suite.load(folder)
            if (stored.effort, stored.machine) != (results.effort, results.machine):
                parser.error(f"{folder} holds a {stored.effort} run on {stored.machine}. Choose another --out.")
            results = stored
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, msgspec.DecodeError) as error:
        parser.error(f"cannot use the results in {folder}: {error}")

    os.environ[PEERS_VARIABLE] = str(arguments.peers.resolve())
    os.environ["RUST_LOG"] = "warn"  # torchft would spend time on several lines of log a step
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_REPOSITORY), os.environ.get("PYTHONPATH")]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names = list(dict.fromkeys(arguments.only or suite.MEASURES))
    print(tables.text_heading(results), flush=True)
    try:
        for name in names:
            results.outcomes[name] = suite.run(name, effort)
            suite.save(results, folder)
            print(tables.text_rows(name, results.outcomes[name]), flush=True)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        drawn = suite.draw(results, folder)
    outcomes = [results.outcomes[name] for name in names]
    verdicts = [row.met for outcome in outcomes for row in outcome.rows]
    failures = sum(outcome.error is not None for outcome in outcomes)
    print(f"\n{verdicts.count(True)} targets met, {verdicts.count(False)} missed; {failures} measures failed.")
    print(f"The results are in {folder}" + (", with plots." if drawn else ". Plots need matplotlib."))
    return 1 if failures else 3 if False in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
