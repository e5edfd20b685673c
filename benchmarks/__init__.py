"""The benchmarks of `make bench`. A reference, if any, is measured in the same run."""
