"""Upstream's CRC-64: ECMA's constant, unreflected, in a right-shifting register.

Shifting a bit out divides by x modulo the polynomial. So the low half of a message can be
multiplied by a 64-bit constant and folded onto the high half, all in Python's big integers.
"""

from __future__ import annotations

import functools

_CONSTANT = 0x42F0E1EBA9EA3693
_ONES = 2**64 - 1
_CHUNK = 1 << 16  # its intermediate values stay in the processor's cache


def checksum(content: bytes) -> str:
    register = _ONES
    for start in range(0, len(content), _CHUNK):
        chunk = content[start : start + _CHUNK]
        register = _shift_out(int.from_bytes(chunk, "little") ^ register, 8 * len(chunk))
    return f"{register ^ _ONES:016x}"


def _shift_out(value: int, bits: int) -> int:
    while bits > 128:
        half = 1 << (bits.bit_length() - 2)
        low = value & ((1 << half) - 1)
        value >>= half
        for power in _factor(half):
            value ^= low << power
        bits -= half
    for _ in range(bits):
        value = (value >> 1) ^ (_CONSTANT if value & 1 else 0)
    return value


@functools.cache
def _factor(bits: int) -> list[int]:
    """The terms of the polynomial that shifting out `bits` multiplies by."""
    factor = _shift_out(1, bits)
    return [power for power in range(64) if factor >> power & 1]
