"""Hashes that name content."""

import hashlib


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
