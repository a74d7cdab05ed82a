"""The commands, grouped by job.

A command's docstring is its help, and what it returns is the exit status, with None for 0. Each command imports what
it needs only when it runs, so that `--help` is instant.
"""
