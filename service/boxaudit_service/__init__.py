"""The REST API, in front of any backend."""
