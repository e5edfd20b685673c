"""A suite against a store: its trials, their states, and the weights that they need."""
