"""Seeds that follow from other values. Stored positions depend on them, so they must never change."""

import xxhash


def derive_seed(*parts: object) -> int:
    return xxhash.xxh3_128_intdigest(" ".join(map(str, parts)).encode())


def seed_words(seed: int) -> list[int]:
    """A 128-bit seed in the form that NumPy's legacy generator takes."""
    return [seed >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96)]
