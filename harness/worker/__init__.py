"""Execution of work in subprocesses, which isolates crashes and hangs. It does not import Ray."""
