"""Scheduling of trials, with Ray or under `--debug`."""
