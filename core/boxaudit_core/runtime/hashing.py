"""SHA-256 hashes, in hex, for cache keys and ids."""

import hashlib


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def digest_of(*values: object) -> str:
    """Hash values by their `repr`. Pass no sets or numpy arrays: theirs is unordered or cut short."""
    return digest(ascii(values).encode())
