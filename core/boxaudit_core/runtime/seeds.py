"""Validates random seeds."""

from boxaudit_core.errors import BoxauditError

# The largest seed that every library in use accepts.
MAX_SEED = 2**32 - 1


def require_seed(seed: int) -> int:
    if not 0 <= seed <= MAX_SEED:
        raise BoxauditError(f"The seed must be from 0 to {MAX_SEED}, got {seed}.")
    return seed
