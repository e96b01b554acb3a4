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


def _tiny(dtype: torch.dtype) -> float:
    """The size below which a type's gap is taken to stay the same."""
    return max(torch.finfo(dtype).tiny, _SMALLEST)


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

    def master_param(self, x: View) -> Tensor:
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
        units = ((master - new) / self._unit(master, dtype)).round()
        units = self._within_gap(units, dtype).nan_to_num()
        # An infinite weight, as in a mask, stays what it is.
        update = torch.where(old.isinf(), g, new - old)
        if self.bits == 24:
            return update, {"correction": units}
        coarse = (units * 2**-8).floor()
        return update, {"correction": coarse, "fine": units - coarse * 256}
