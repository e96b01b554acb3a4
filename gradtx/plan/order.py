"""The checks that a chain's stages come in an order that makes sense."""

from __future__ import annotations

from gradtx.plan.stage import COUNTER, Stage


class Order:
    """What the stages so far have done to each leaf."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        self.rates: dict[int, Stage] = {}
        self._first: dict[int, Stage] = {}
        self._sealed: dict[int, Stage] = {}
        self._finishing: dict[int, Stage] = {}
        self._averaging: dict[int, Stage] = {}
        self._constraining: dict[int, Stage] = {}

    def seal(self, gate: Stage) -> None:
        """Let no later stage have the gate's leaves."""
        self._sealed.update({i: gate for i in gate.chosen})

    def check(self, stage: Stage) -> None:
        """Raise if a stage may not come next. Otherwise note it."""
        rule, role = stage.rule, stage.rule._placement()
        if rule._batched:
            for _, earlier in _meetings(stage, self._first):
                raise ValueError(
                    f"{stage.name} takes per-example gradients, so it goes before {earlier.name}"
                )
        if not (rule._keeps_step or stage.idle):
            final = _meetings(stage, self._averaging)
            final += _meetings(stage, self._constraining) if role in (None, "signed") else []
            for i, earlier in final:
                raise ValueError(
                    f"{stage.name} would change the step of {self._paths[i]!r} after "
                    f"{earlier.name} has taken it as final; move it before {earlier.name}, or "
                    "inside it"
                )
        for i, gate in _meetings(stage, self._sealed):
            raise ValueError(
                f"{stage.name} comes after {gate.name} for {self._paths[i]!r}, so it would step on "
                f"the zeros that {gate.name} emits when idle; move it inside {gate.name}"
            )
        self._check_against_rates(stage, role)
        for record, applies in (
            (self.rates, role == "rate"),
            (self._first, stage.name != COUNTER),
            (self._finishing, role == "finish"),
            (self._averaging, rule._evaluates()),
            (self._constraining, rule._constrains),
        ):
            if applies:
                record.update({i: stage for i in stage.chosen if i not in record})

    def _check_against_rates(self, stage: Stage, role: str | None) -> None:
        for i, rate in _meetings(stage, self.rates) if role in ("rate", "penalty") else ():
            if role == "rate":
                raise ValueError(
                    f"{self._paths[i]!r} has two learning rates, from {rate.name} and "
                    f"{stage.name}, and their signs would cancel; keep one. Presets such as adam "
                    "include theirs"
                )
            raise ValueError(
                f"{stage.name} comes after {rate.name} for {self._paths[i]!r}, so it would push "
                "the wrong way; move it before the learning rate (for decay that the rate does "
                "not scale, pass after_lr=True)"
            )
        for i, earlier in _meetings(stage, self._finishing) if role == "rate" else ():
            raise ValueError(
                f"{earlier.name} works on finished updates, but {stage.name} comes after it for "
                f"{self._paths[i]!r}; move it after the learning rate"
            )


def _meetings(stage: Stage, earlier: dict[int, Stage]) -> list[tuple[int, Stage]]:
    """Each of a stage's leaves that has an entry in `earlier`, with that entry."""
    return [(i, earlier[i]) for i in stage.chosen if i in earlier] if earlier else []
