"""Stages that choose how far to go along an update by evaluating the loss there."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import torch

from gradtx.kit import (
    Flat,
    Hyper,
    Input,
    Objective,
    View,
    as_scalar,
    choice,
    hyper,
    hyperparameters_of,
    is_transformed,
    required,
    scalar_device,
    whole,
)
from gradtx.transforms.lbfgs import WholeVectorRule, dot


class _Sample(NamedTuple):
    """A step size, with the loss there and its derivative along the line."""

    t: float
    value: float
    slope: float


class _Line:
    """The loss at `params + t * direction`."""

    def __init__(self, objective: Objective, params: Flat, direction: Flat) -> None:
        self._objective, self._params, self._direction = objective, params, direction
        self.trials = 0

    def _moved(self, t: float) -> Flat:
        self.trials += 1
        return {path: p + t * self._direction[path] for path, p in self._params.items()}

    def value(self, t: float) -> float:
        return float(self._objective.value(self._moved(t)))

    def point(self, t: float) -> _Sample:
        value, grads = self._objective.value_and_grad(self._moved(t))
        return _Sample(t, float(value), float(dot(grads, self._direction)))


def _excess(amount: float) -> float:
    """By how much a condition `amount <= 0` fails. NaN fails without bound."""
    return math.inf if math.isnan(amount) else max(amount, 0.0)


class _LineSearch(WholeVectorRule):
    """Scales finished updates by a step size that `_search` finds, in Python floats."""

    role = "finish"
    needs = ("raw_grad",)
    inputs: ClassVar = {"value_fn": Input(kind="object"), "loss": Input(None, "object")}

    def start(self, params: Flat) -> dict[str, Any]:
        if not params:
            return {}
        like = next(iter(params.values()))
        return {
            "step_size": like.new_ones((), dtype=torch.float64, device=scalar_device(like.device)),
            "trials": like.new_zeros((), dtype=torch.int64),
        }

    def _search(self, line: _Line, origin: _Sample, last: float, x: SimpleNamespace) -> float:
        """The step size, given the last one."""
        raise NotImplementedError

    def update_tree(
        self, grads: Flat, state: dict[str, Any], params: Flat, x: View
    ) -> tuple[Flat, dict[str, Any]]:
        name, objective, loss = type(self).__name__, x.value_fn, x.inputs["loss"]
        if is_transformed():
            raise RuntimeError(
                f"{name} cannot run under torch.func or torch.compile, since it branches on the "
                "loss; use a fixed rate there, as in lbfgs(lr, linesearch=None)"
            )
        hypers = {key: getattr(x, key) for key in hyperparameters_of(self)}
        read = [*grads.values(), *params.values(), *hypers.values()]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in read):
            raise RuntimeError(
                f"{name} cannot be differentiated, since it branches on the loss; call update "
                "under torch.no_grad(), or use a fixed rate"
            )
        with torch.no_grad():
            loss = objective.value(params) if loss is None else loss
            value = float(as_scalar(loss, state["step_size"].device, "the loss").detach())
            origin = _Sample(0.0, value, float(dot(x.raw_grad, grads)))
            line = _Line(objective, params, grads)
            numbers = SimpleNamespace(**{key: float(one.detach()) for key, one in hypers.items()})
            # A search that failed leaves 0, from which no later one could grow.
            t = self._search(line, origin, float(state["step_size"]) or 1.0, numbers)
        # 0 times an update that is not finite would still be NaN.
        updates = {path: u * t if t else torch.zeros_like(u) for path, u in grads.items()}
        found = {"step_size": t, "trials": line.trials}
        return updates, {k: torch.full_like(state[k], v) for k, v in found.items()}


class scale_by_backtracking_linesearch(_LineSearch):
    """Shortens the update `u` until the loss falls enough. It goes after the learning rate.

        f(p + t u) <= (1 + rtol) f(p) + t slope_rtol <u, g> + atol

    `t` starts at `increase_factor` times the last one, at most `max_learning_rate`, and is
    multiplied by `decrease_factor` up to `max_backtracking_steps` times. If the loss is still not
    finite then, `t` is 0. `f` is the input `value_fn`, or the optimizer's closure; the input `loss`
    saves evaluating `f(p)`. The state has `step_size` and the number of `trials`.
    Armijo, "Minimization of Functions Having Lipschitz Continuous First Partial Derivatives", 1966.

    >>> tx = gtx.chain(gtx.sgd(1.0), gtx.scale_by_backtracking_linesearch(15))
    """

    max_backtracking_steps: int = required(whole(least=0))
    slope_rtol: Hyper = hyper(1e-4)
    decrease_factor: Hyper = hyper(0.8, "(0, 1)")
    increase_factor: Hyper = hyper(1.5, "(0, inf]")
    max_learning_rate: Hyper = hyper(1.0, "(0, inf]")
    atol: Hyper = hyper(0.0)
    rtol: Hyper = hyper(0.0)

    def _search(self, line: _Line, origin: _Sample, last: float, x: SimpleNamespace) -> float:
        t: float = min(x.increase_factor * last, x.max_learning_rate)
        for cuts in range(self.max_backtracking_steps + 1):
            t *= x.decrease_factor if cuts else 1.0
            rise = line.value(t) - (1 + x.rtol) * origin.value
            error = _excess(rise - t * x.slope_rtol * origin.slope)
            if error <= x.atol:
                break
        return 0.0 if error == math.inf else t


def _between(low: _Sample, high: _Sample, third: _Sample) -> float:
    """The next step size: the minimum of a cubic, or else of a parabola, if it is well inside."""

    def bend(point: _Sample) -> float:
        # With d = t - low.t, the model is low.value + low.slope d + (b + a d) d^2. This is b + a d.
        d = point.t - low.t
        return (point.value - low.value - low.slope * d) / (d * d)

    def cubic() -> float:
        a = (bend(high) - bend(third)) / (high.t - third.t)
        b = bend(high) - a * (high.t - low.t)
        return low.t + (math.sqrt(b * b - 3 * a * low.slope) - b) / (3 * a)

    def parabola() -> float:
        return low.t - low.slope / (2 * bend(high))

    left, right = sorted((low.t, high.t))
    for minimum, margin in ((cubic, 0.2), (parabola, 0.1)):
        try:
            t = minimum()
        except (ZeroDivisionError, ValueError):  # The points coincide, or there is no minimum.
            continue
        if left + margin * (right - left) < t < right - margin * (right - left):
            return t
    return (left + right) / 2


class scale_by_zoom_linesearch(_LineSearch):
    """Scales the update `u` to meet the strong Wolfe conditions. It goes after the learning rate.

    With `f(t)` the loss at `p + t u`, and each within `tol`:

        f(t) <= f(0) + t slope_rtol f'(0)
        |f'(t)| <= curv_rtol |f'(0)|

    Where `f(t) <= f(0) + approx_dec_rtol |f(0)|`, rounding can hide the first, so
    `f'(t) <= (2 slope_rtol - 1) f'(0)` will do instead. `t` starts at 1 (`"one"`) or at the last
    one (`"keep"`), and grows by `increase_factor` until a solution is enclosed; interpolation then
    narrows the interval. When the trials run out, or the interval is below `stepsize_precision`, a
    `t` that meets the first condition is taken. Inputs and state are those of
    `scale_by_backtracking_linesearch`. Nocedal and Wright, "Numerical Optimization", 2006,
    algorithms 3.5 and 3.6; Hager and Zhang, "Algorithm 851: CG_DESCENT", 2006.

    >>> tx = gtx.chain(gtx.sgd(1.0), gtx.scale_by_zoom_linesearch(20))
    """

    max_linesearch_steps: int = required(whole())
    max_learning_rate: Hyper | None = hyper(None, "(0, inf]", none=math.inf)
    tol: Hyper = hyper(0.0)
    increase_factor: Hyper = hyper(2.0, "[1, inf)")
    slope_rtol: Hyper = hyper(1e-4)
    curv_rtol: Hyper = hyper(0.9, "[0, inf]")
    approx_dec_rtol: Hyper | None = hyper(1e-6, none=0.0)
    stepsize_precision: Hyper = hyper(1e-5)
    initial_guess_strategy: str = choice("keep", "one")

    def _errors(self, origin: _Sample, point: _Sample, x: SimpleNamespace) -> tuple[float, float]:
        """By how much the point fails each of the two conditions."""
        rise = point.value - origin.value
        decrease = _excess(rise - x.slope_rtol * point.t * origin.slope)
        if self.approx_dec_rtol is not None:
            by_slope = _excess(point.slope - (2 * x.slope_rtol - 1) * origin.slope)
            by_value = _excess(rise - x.approx_dec_rtol * abs(origin.value))
            decrease = min(decrease, max(by_slope, by_value))
            decrease = math.inf if math.isnan(point.slope) else decrease
        return decrease, _excess(abs(point.slope) - x.curv_rtol * abs(origin.slope))

    def _search(self, line: _Line, origin: _Sample, last: float, x: SimpleNamespace) -> float:
        t = last if self.initial_guess_strategy == "keep" else 1.0
        # `low` is the end of the interval with the lower loss; `high` is None until there is one.
        low = third = safe = origin
        high: _Sample | None = None
        for trial in range(self.max_linesearch_steps):
            point = line.point(
                min(t, x.max_learning_rate) if high is None else _between(low, high, third)
            )
            decrease, curvature = self._errors(origin, point, x)
            if max(decrease, curvature) <= x.tol:
                return point.t
            if decrease <= x.tol and (high is None or point.value < safe.value):
                safe = point
            too_far = decrease > 0 or (trial > 0 and point.value >= low.value)
            if high is None:
                if too_far:
                    high = point
                elif point.slope >= 0:
                    low, high = point, low
                elif point.t >= x.max_learning_rate:
                    return point.t
                else:
                    low, t = point, point.t * x.increase_factor
                third = low
            elif abs(high.t - low.t) <= x.stepsize_precision and safe.t > 0:
                break
            elif too_far:
                high, third = point, high
            elif point.slope * (high.t - low.t) >= 0:
                low, high, third = point, low, high
            else:
                low, third = point, low
        return safe.t if safe.t > 0 or decrease == math.inf else point.t
