"""Trial ids, and the matching of planned trials to stored results. No other package hashes a part of an id."""
