"""ChaCha20 against the vectors of RFC 8439, and the normal draws that are made from it."""

import math

import pytest
import torch
from scipy import stats

from gradtx.core.tensors import chacha

pytestmark = pytest.mark.cpu_only
VECTORS = {
    "2.3.2": (
        bytes(range(32)),
        bytes.fromhex("000000090000004a00000000"),
        1,
        "e4e7f110 15593bd1 1fdd0f50 c47120a3 c7f4d1c7 0368c033 9aaa2204 4e6cd4c3 "
        "466482d2 09aa9f07 05d7c214 a2028bd9 d19c12b5 b94e16de e883d0cb 4e3c50a2",
    ),
    "A.1 #1": (
        bytes(32),
        bytes(12),
        0,
        "ade0b876 903df1a0 e56a5d40 28bd8653 b819d2bd 1aed8da0 ccef36a8 c70d778b "
        "7c5941da 8d485751 3fe02477 374ad8b8 f4b8436a 1ca11815 69b687c3 8665eeb2",
    ),
}


def words(data, dtype=torch.int32):
    return torch.frombuffer(bytearray(data), dtype=dtype)


@pytest.mark.parametrize("section", VECTORS)
def test_a_block_is_the_published_one(section):
    key, nonce, counter, expected = VECTORS[section]
    counter, nonce = words(counter.to_bytes(4, "little") + nonce, torch.int64)
    block = chacha.keystream(words(key), nonce, torch.stack([counter + 7, counter]))[:, 1]
    assert " ".join(f"{word % 2**32:08x}" for word in block.tolist()) == expected


def test_draws_are_normal_and_none_comes_twice():
    drawn = chacha.normal(words(bytes(32)), torch.tensor(3), 300_001)
    assert len(drawn.unique()) == 300_001
    assert stats.kstest(drawn, "norm").pvalue > 1e-3
    for lag in range(1, 9):
        assert torch.stack([drawn, drawn.roll(lag)]).corrcoef()[0, 1].abs() < 4.5 / 300_001**0.5


def test_the_extreme_words_give_the_ends_of_the_tails():
    least, most = (torch.full((16, 1), word, dtype=torch.int32) for word in (-(2**31), 2**31 - 1))
    assert chacha.box_muller(least).max().item() == pytest.approx(math.sqrt(2 * 65 * math.log(2)))
    assert not chacha.box_muller(most).any()
