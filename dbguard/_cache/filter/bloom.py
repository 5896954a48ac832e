"""A Bloom filter whose eight bits for a key all lie in one 64-bit word."""

from collections.abc import Iterable
from hashlib import blake2b

BITS_PER_KEY = 20
"""With this many, a full filter mistakes about 1 in 400 absent keys for present."""

_PAIRS = [1 << (n & 63) | 1 << (n >> 6) for n in range(4096)]
"""For each 12 bits of a hash, a mask with the two bits that they choose."""


def hash_of(key: object) -> int:
    """Hash a key, ignoring case and outer spaces as many collations do.

    At worst, that makes the filter mistake an absent key for a present one.
    """
    text = str(key).strip().casefold().encode(errors="surrogatepass")
    return int.from_bytes(blake2b(text, digest_size=12).digest())


def _mask(hashed: int) -> int:
    return (
        _PAIRS[hashed & 4095]
        | _PAIRS[hashed >> 12 & 4095]
        | _PAIRS[hashed >> 24 & 4095]
        | _PAIRS[hashed >> 36 & 4095]
    )


class Bloom:
    def __init__(self, size: int) -> None:
        """`size` is in bytes, and a multiple of 8."""
        self.data = bytearray(size)
        self.capacity = size * 8 // BITS_PER_KEY
        self._words = memoryview(self.data).cast("Q")

    @classmethod
    def for_keys(cls, keys: int) -> "Bloom":
        return cls(8 * (1 + keys * BITS_PER_KEY // 64))

    def add(self, hashes: Iterable[int]) -> None:
        words, length = self._words, len(self._words)
        for hashed in hashes:
            mask = _mask(hashed)  # Computed first, so that no other thread runs within the `|=`.
            words[(hashed >> 48) % length] |= mask

    def __contains__(self, hashed: int) -> bool:
        mask = _mask(hashed)
        return self._words[(hashed >> 48) % len(self._words)] & mask == mask
