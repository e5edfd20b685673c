"""Loading of a suite's YAML file, and its expansion into rows."""
