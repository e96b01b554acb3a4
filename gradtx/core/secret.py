"""The key of noise that must stay secret. It lives in a chain, and never in a state."""

from __future__ import annotations

import os
import struct
from typing import Any

import torch
from torch import Tensor

from gradtx.core.hyper import Seed, is_whole, tensor_seed
from gradtx.core.record import Record, cleaned, same
from gradtx.core.tensors import chacha
from gradtx.core.tensors.device import CPU, moved, tensor_on
from gradtx.core.torch_private import is_vmapped

_SEED_BITS = 128


def _from_system(layout: str) -> tuple[int, ...]:
    """Random integers from the operating system, in a layout of `struct`."""
    if torch.compiler.is_compiling():  # They would become constants of the graph.
        raise RuntimeError(
            "without a seed, private noise takes its key from the operating system, which "
            "torch.compile cannot; build the chain and call init outside the compiled function"
        )
    return struct.unpack(layout, os.urandom(struct.calcsize(layout)))


def _random_key() -> Tensor:
    return tensor_on(CPU, _from_system("8i"), torch.int32)


def _key_from(seed: int) -> Tensor:
    unsigned = [(seed >> (32 * n)) % 2**32 for n in range(8)]
    return tensor_on(CPU, unsigned, torch.int64).to(torch.int32)


class _Process:
    """Mixed into the keys that have no seed, so that a forked child does not share its parent's."""

    key = _random_key()

    @classmethod
    def renew(cls) -> None:
        cls.key = _random_key()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Process.renew)


class SecretKey:
    """A ChaCha20 key: from a seed, or with None from the operating system.

    It does not print its seed. A copy or pickle of one without a seed gets a key of its own.
    """

    def __init__(self, seed: Seed | None) -> None:
        self._seed = seed
        # A tensor, since torch.compile would write numbers into the code that it caches on disk.
        if seed is None:
            self._key = _random_key()
        elif isinstance(seed, int):
            self._key = _key_from(seed)

    def __repr__(self) -> str:
        return "None" if self._seed is None else "<secret>"

    def __reduce__(self) -> tuple[Any, ...]:
        return SecretKey, (self._seed,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SecretKey) and same(self._seed, other._seed)

    def is_from(self, value: object) -> bool:
        """Whether a value is this key's seed, unless that is so small that anyone can guess it."""
        if isinstance(self._seed, Tensor):
            return isinstance(value, Tensor) and same(self._seed, value.to(torch.int64))
        return is_whole(value, 2**16) and value == self._seed

    def first_nonce(self) -> int:
        """Where a state starts to count. Without a seed, a chain's states start far apart."""
        return _from_system("Q")[0] >> 2 if self._seed is None else 0

    def normal(self, nonce: Tensor, size: int, *, pure: bool) -> Tensor:
        """`size` standard normal float64 draws, on the device of the 0-d int64 `nonce`.

        Unless they must be a `pure` function of the nonce, a key without a seed is new each time.
        """
        return chacha.normal(moved(self._key_now(pure), nonce.device), nonce, size)

    def _key_now(self, pure: bool) -> Tensor:
        if isinstance(self._seed, Tensor):
            return torch.nn.functional.pad(torch.stack(chacha.words_of(self._seed)), (0, 6))
        if self._seed is not None:
            return self._key
        if is_vmapped():
            raise RuntimeError(
                "without a seed, the members of a vmap could share their private noise; build the "
                "chain inside the vmap, from a batched tensor of secret seeds: seed=seeds[member]"
            )
        return self._key ^ _Process.key if pure else _random_key()


class ReplacedKey(SecretKey):
    """A new key in place of the bare seed of an older pickle, whose checkpoints gave it away."""


def unpickled_key(seed: object) -> SecretKey:
    """The key for what a pickle has in a field that `secret_field` declares."""
    return seed if isinstance(seed, SecretKey) else ReplacedKey(None)


def keys_in(value: object) -> list[SecretKey]:
    """The keys that a transform holds, at any depth."""
    if isinstance(value, SecretKey):
        return [value]
    if isinstance(value, Record):
        return keys_in(tuple([getattr(value, name) for name in value._fields]))
    if isinstance(value, dict):
        return keys_in(tuple(value.values()))
    return [key for part in value for key in keys_in(part)] if isinstance(value, tuple) else []


def _clean_secret(value: Any, where: str) -> SecretKey:
    if isinstance(value, SecretKey):
        return SecretKey(value._seed)
    if value is None:
        return SecretKey(None)
    if isinstance(value, Tensor):
        return SecretKey(tensor_seed(value, where))
    if not is_whole(value, 0) or int(value) >= 2**_SEED_BITS:
        raise ValueError(
            f"{where} must be an integer from 0 to 2**{_SEED_BITS} - 1, such as secrets.randbits("
            f"{_SEED_BITS}), a 0-d integer tensor, or None for a key from the operating system; "
            f"got another {type(value).__name__}"
        )
    return SecretKey(int(value))


def secret_field() -> Any:
    """Declare the field `seed` of noise that must stay secret. The rule holds a `SecretKey`."""
    return cleaned(_clean_secret, None)
