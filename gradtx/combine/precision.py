"""Keeping state and parameters in few bits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradtx.kit import (
    Rule,
    Seed,
    Step,
    View,
    choice,
    dither,
    dither_offset,
    is_transformed,
    power_of_two,
    rounded,
    seed_field,
    store_state,
)

# Released pickles look for `store_state` here.
__all__ = ["keep_master_weights", "round_stochastically", "store_state"]


SIXTEEN_BITS = torch.bfloat16, torch.float16
#: Far enough above the smallest float32 that a fraction of a gap there is still a normal number.
_SMALLEST = 2.0**-100
#: Just short of half the gap between two bfloat16 values, in last bits of a float32.
_MOST_UNITS = 2**15 - 1


def _tiny(dtype: torch.dtype) -> float:
    """The size below which a type's gap is taken to stay the same."""
    return max(torch.finfo(dtype).tiny, _SMALLEST)


def _master_by_bits(param: Tensor, correction: Tensor, fine: Tensor) -> Tensor:
    units = torch.add(fine, correction.to(torch.int16), alpha=256).clamp(min=-_MOST_UNITS)
    size = param.abs()
    has_gap = (size > _SMALLEST) & (size < torch.inf)
    outward = units * param.sign().to(torch.int8).mul(has_gap)  # The bits hold the size.
    return (param.float().view(torch.int32) + outward).view(torch.float32)


def _corrections_by_bits(master: Tensor, rounded: Tensor) -> dict[str, Tensor]:
    outward = (master.view(torch.int32) - rounded.view(torch.int32)).clamp(
        -_MOST_UNITS, _MOST_UNITS
    )
    units = outward.to(torch.int16) * master.to(torch.bfloat16).sign().to(torch.int8)
    return {"correction": (units >> 8).to(torch.int8), "fine": units.to(torch.uint8)}


class round_stochastically(Rule):
    """Last in a chain, rounds 16-bit parameters up or down at random, so that the mean is exact.

    Rounding to the nearest would drop every update below half the gap between two values, which
    for a bfloat16 weight of 1 is 0.002. Gupta et al., "Deep Learning with Limited Numerical
    Precision", 2015.

    >>> tx = gtx.chain(gtx.adamw(1e-4), gtx.round_stochastically())
    """

    seed: Seed = seed_field()

    role = "final"
    clocked = True
    sparse = touched_rows_only = True

    def covers(self, path: str, param: Tensor) -> bool:
        return param.dtype in SIXTEEN_BITS

    def constants(self, path: str, param: Tensor) -> Mapping[str, float]:
        return {"eps": torch.finfo(param.dtype).eps, "tiny": _tiny(param.dtype)}

    def shared(self) -> Mapping[str, Seed]:
        return {"seed": self.seed}

    def derive(self, x: View) -> dict[str, Tensor]:
        return {"offset": dither_offset(x.seed, x.step, x.salt)}

    def apply(self, g: Tensor, x: View) -> Step:
        return rounded(x.param + g, dither(x.offset, x.position), x.eps, x.tiny) - x.param, {}


class keep_master_weights(Rule):
    """Last in a chain, keeps 16-bit parameters in 32 or 24 `bits`, so that small updates add up.

        master = param + correction * gap / 255                     # 24 bits
        master = param + (correction + fine / 256) * gap / 256      # 32 bits

    The parameter is its master, rounded to the nearest. The state has only an int8 `correction`,
    which counts parts of the `gap` to the next 16-bit value, and for 32 bits a uint8 `fine`. So
    whatever is loaded into the parameter, its master still rounds to it. Every stage reads the
    master as the parameter, and `master_params` exports it. Other leaves pass through, and hold no
    state. An `Optimizer` keeps 32-bit masters without being asked.
    Gonzalez Ortiz et al., "FlashOptim: Optimizers for Memory Efficient Training", 2026.

    >>> tx = gtx.chain(gtx.adamw(1e-4), gtx.keep_master_weights(24))
    """

    bits: int = choice(32, 24)

    role = "final"
    sparse = touched_rows_only = True

    def covers(self, path: str, param: Tensor) -> bool:
        return param.dtype in SIXTEEN_BITS

    @property
    def master_bits(self) -> int:  # type: ignore[override]
        return self.bits

    def upgraded(self, held: dict[str, Any]) -> dict[str, Any]:
        """A correction of 24 bits opens in 32."""
        if self.bits == 24 or "fine" in held or not held.get("correction"):
            return held
        coarse, fine = {}, {}
        for path, correction in held["correction"].items():
            units = (correction.float() * (2**16 / 255)).round()
            coarse[path] = (units * 2**-8).floor().to(torch.int8)
            fine[path] = (units - coarse[path].float() * 256).to(torch.uint8)
        return {**held, "correction": coarse, "fine": fine}

    def slots(self, param: Tensor) -> Mapping[str, Tensor]:
        # Not one int16, which neither gloo nor NCCL can gather for a checkpoint.
        dtypes = {"correction": torch.int8} | ({"fine": torch.uint8} if self.bits == 32 else {})
        return {name: torch.zeros_like(param, dtype=dtype) for name, dtype in dtypes.items()}

    def _unit(self, master: Tensor, dtype: torch.dtype) -> Tensor:
        """The smallest correction. 255 is odd, and so puts no master halfway between two values."""
        parts = 2**16 if self.bits == 32 else 255
        return power_of_two(master, _tiny(dtype)) * (torch.finfo(dtype).eps / parts)

    def _within_gap(self, units: Tensor, dtype: torch.dtype) -> Tensor:
        """Short of half the gap, at 32 bits by one float32, so that the master rounds back."""
        most = 2**15 - 2**-7 / torch.finfo(dtype).eps if self.bits == 32 else 127
        return units.clamp(-most, most)

    def _goes_by_bits(self, param: Tensor) -> bool:
        """A unit of a bfloat16 at 32 bits is the last bit of a float32, so integers can count them.

        The results are the same in a third of the operations, but vmap and autograd cannot follow.
        """
        if self.bits != 32 or param.dtype is not torch.bfloat16:
            return False
        return not (is_transformed() or param.requires_grad)

    def master_param(self, x: View) -> Tensor:
        if self._goes_by_bits(x.stored_param):
            return _master_by_bits(x.stored_param, x.correction, x.fine)
        dtype, param, units = x.stored_param.dtype, x.stored_param.float(), x.correction.float()
        units = self._within_gap(units * 256 + x.fine.float() if self.bits == 32 else units, dtype)
        # Below a power of two the gap is half as wide, so ask on the side that the master is on.
        unit = self._unit(torch.where(units * param < 0, param * (1 - 2**-12), param), dtype)
        master = param + units * unit
        if dtype is torch.bfloat16:
            return torch.where(param.abs() <= _SMALLEST, param, master)
        return master

    def apply(self, g: Tensor, x: View) -> Step:
        dtype, old, master = x.stored_param.dtype, x.stored_param.float(), x.param + g
        new = master.to(dtype).float()
        # An infinite weight, as in a mask, stays what it is.
        update = (new - old).masked_fill(x.stored_param.isinf(), 0.0)
        if self._goes_by_bits(x.stored_param):
            return update, _corrections_by_bits(master, new)
        units = ((master - new) / self._unit(master, dtype)).round()
        units = self._within_gap(units, dtype).nan_to_num()
        if self.bits == 24:
            return update, {"correction": units}
        coarse = (units * 2**-8).floor()
        return update, {"correction": coarse, "fine": units - coarse * 256}
