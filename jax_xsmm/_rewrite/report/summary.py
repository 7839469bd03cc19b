"""A program's findings on one screen."""

import collections
import textwrap
from collections.abc import Sequence
from pathlib import Path

from jax_xsmm._rewrite.report.findings import Finding, Verdict

_SECTIONS = {
    "On the kernels": (Verdict.NATIVE,),
    "Left to XLA": (Verdict.LEFT, Verdict.UNLISTED),
    "Near misses": (Verdict.MISSED,),
}
_MOST_GROUPS = 12  # In a section.
_MOST_LEVELS = 4  # Of a path. The innermost tell most.
_WIDTH = 120


def _title(finding: Finding) -> str:
    if finding.verdict is Verdict.NATIVE:
        return finding.name + (f" ({', '.join(finding.features)})" if finding.features else "")
    return f"{finding.name}: {finding.reason.split(': ', 1)[-1]}"


def _multiply_adds(findings: Sequence[Finding]) -> float:
    return sum(one.multiply_adds for one in findings)


def _share(findings: Sequence[Finding], total: float) -> str:
    part = _multiply_adds(findings)
    return (
        ""
        if not part
        else "<1%"
        if part < total / 200
        else ">99%"
        if 0.995 * total < part < total
        else f"{part / total:.0%}"
    )


def _places(group: Sequence[Finding]) -> str:
    labels = ("/".join(one.label.split("/")[-_MOST_LEVELS:]) or Path(one.line).name for one in group)
    first, *others = dict.fromkeys(labels)
    return ", ".join([first, *others]) if len(others) < 2 else f"{first} ... {others[-1]}"


def _section(heading: str, findings: Sequence[Finding], total: float) -> list[str]:
    groups = collections.defaultdict(list)
    for finding in findings:
        groups[_title(finding)].append(finding)
    ranked = sorted(groups.items(), key=lambda item: (-_multiply_adds(item[1]), -len(item[1])))
    lines = [f"{heading}:"]
    for title, group in ranked[:_MOST_GROUPS]:
        start = f"{_share(group, total):>5} {len(group):4} x {title}"
        fits = len(start) + len(places := _places(group)) + 4 <= _WIDTH
        lines.append(f"{start}  [{places}]" if fits else f"{start}\n{'':15}[{places}]")
    if rest := [one for _, group in ranked[_MOST_GROUPS:] for one in group]:
        lines.append(f"{_share(rest, total):>5} {len(rest):4} x others")
    return lines


def summarise(findings: Sequence[Finding]) -> str:
    total = _multiply_adds(findings)
    native = [one for one in findings if one.verdict is Verdict.NATIVE]
    lines = [f"{_share(native, total) or '0%'} of {total:.2g} multiply-adds run on the kernels."] if total else []
    for advice in (one for one in findings if one.verdict is Verdict.ADVICE):
        lines += textwrap.wrap(f"Note: {advice.reason}.", _WIDTH)
    for heading, verdicts in _SECTIONS.items():
        if own := [one for one in findings if one.verdict in verdicts]:
            lines += _section(heading, own, total)
    if any(one.name == "while" for one in findings):
        lines.append("A while loop counts as one step.")
    lines.append("Shares are of multiply-adds, not of time. All other work is XLA's; jax_xsmm.profile measures it.")
    return "\n".join(lines)
