"""Storage, threads, progress and hashing."""
