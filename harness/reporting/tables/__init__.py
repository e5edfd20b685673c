"""Tables of results and verdicts."""
