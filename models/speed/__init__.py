"""The built-in models' benchmarks and reference implementations, for `harness doctor --speed`."""
