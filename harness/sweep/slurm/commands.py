"""Slurm's command-line programs."""

import re
import subprocess

from harness.errors import InvalidInputError


def run_slurm_command(*command: str, input_text: str = "") -> str:
    """Run `command` and return its output. Its warnings and errors go to standard error."""
    try:
        result = subprocess.run(command, input=input_text, stdout=subprocess.PIPE, text=True)
    except FileNotFoundError:
        raise InvalidInputError(
            f"{command[0]} was not found on PATH. Run this on a login node of a Slurm cluster."
        ) from None
    if result.returncode:
        raise InvalidInputError(f"{command[0]} exited with status {result.returncode}.")
    return result.stdout.strip()


def get_field(description: str, name: str) -> str:
    """Return the first word of the field `name` in the output of `scontrol show`, or ""."""
    match = re.search(rf"(?<!\S){name}=(\S*)", description)
    return match[1] if match else ""
