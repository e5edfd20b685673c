"""Submitting a sweep to Slurm, and running it inside the job."""
