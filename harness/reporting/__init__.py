"""Reports, which are computed from the store's contents and nothing else."""
