"""What a load, or a change of the chain, has to say."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradtx.state.carry import Differences

_KINDS = ("missing", "unexpected", "mismatched")


@dataclass
class LoadReport(Differences):
    """How a state differed from what the optimizer needs. It is false if in nothing."""

    #: The numbers that beat others: saved or given ones, or a new schedule. They leave it false.
    overridden: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.mismatched)

    def refuse(self) -> None:
        """Raise if anything differs."""
        lines = []
        for kind in _KINDS:
            items = getattr(self, kind)
            lines += [f"  {kind}: {item}" for item in items[:10]]
            if len(items) > 10:
                lines.append(f"  {kind}: {len(items) - 10} more")
        if lines:
            raise ValueError(
                "the checkpoint is from another chain or model, or is incomplete, so nothing was "
                "loaded. To change the recipe, load into the old one and call set_chain; or pass "
                "strict=False to load what matches.\n" + "\n".join(lines)
            )


def settled(report: LoadReport, harmless: Differences, strict: bool) -> LoadReport:
    """Refuse a `strict` load that differs. Otherwise the report also gets what refuses none."""
    if strict:
        report.refuse()
    for kind in _KINDS:
        getattr(report, kind).extend(getattr(harmless, kind))
    return report
