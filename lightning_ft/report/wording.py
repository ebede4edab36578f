"""How times, costs and other people's text are put, on the console and on the page."""

import re
import sys
from datetime import datetime, timezone

from lightning_ft.report.model import Fault, GivenUp, Launch, Policy, Verdict

# Control characters steer a terminal, lone surrogates cannot be encoded, and the rest reorder text or are not XML.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069\ufffe\uffff]")
_UNITS = ((86400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s"))


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 120) -> str:
    line = " ".join(text.split())
    return printable(line if len(line) <= width else line[: width - 3] + "...")


def show(text: str) -> None:
    """Prints, even if a host's name does not fit the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    whole = round(seconds)
    large, large_name, small, small_name = next(units for units in _UNITS if whole >= units[0])
    rest = whole % large // small
    return f"{whole // large} {large_name}" + (f" {rest} {small_name}" if rest else "")


def moment(time: float) -> str:
    return datetime.fromtimestamp(time, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC")


def stall(fault: Fault) -> str:
    if fault.stall_seconds is None:
        return "unknown"
    return ("at least " if fault.stall_is_lower_bound else "") + duration(fault.stall_seconds)


def given_up(slot: GivenUp, launch: Launch) -> str:
    host = f" on {slot.host}" if slot.host else ""
    return f"{launch.name_of(slot.replica)}{host} is given up, and no spare has taken it ({slot.cause})"


def policy(policy: Policy) -> str:
    reason = f" ({policy.reason})" if policy.reason else ""
    cause = f": {policy.cause}" if policy.cause else ""
    return policy.name + reason + ("" if policy.exact else f"; the same bits are not promised{cause}")


def verdict(verdict: Verdict | None) -> str:
    """The answer to "bit-exact?"."""
    if verdict is None:
        return "no final verdict"
    if verdict.exact:
        return "yes"
    since = "" if verdict.since is None else f", since step {verdict.since}"
    return f"no{since}: {verdict.cause}" if verdict.cause else f"no{since}"


def percentage(share: float | None) -> str:
    return "unknown" if share is None else f"{share:.1%}"
