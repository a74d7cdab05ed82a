"""The seeds that every library here takes."""

from boxaudit_core.errors import BoxauditError


def require_seed(seed: int) -> int:
    if not 0 <= seed < 2**32:
        raise BoxauditError(f"The seed must be from 0 to {2**32 - 1}, got {seed}.")
    return seed
