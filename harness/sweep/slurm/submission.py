"""The batch script of a sweep, and its submission."""

import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InvalidInputError

from .commands import run_slurm_command

_CPUS_PER_GPU = 8
_GIGABYTES_PER_GPU = 24
_WARNING_SECONDS = 120
_TIME_LIMIT_PATTERN = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


@dataclass(frozen=True)
class SubmittedJob:
    job_id: str
    log_path: str


@dataclass(frozen=True)
class BatchJob:
    """A sweep to submit. `run_arguments` are those of `harness run`."""

    name: str
    run_arguments: list[str]
    node_count: int
    gpus_per_node: str
    """A count, or a type and a count such as `a100:4`."""
    time_limit: str | None
    sbatch_arguments: list[str]
    """These come last, so they override the defaults."""

    @property
    def gpu_count_per_node(self) -> int:
        count = self.gpus_per_node.rpartition(":")[2]
        if not count.isdecimal():
            raise InvalidInputError(
                f"--gpus-per-node {self.gpus_per_node}: expected COUNT or TYPE:COUNT."
            )
        return int(count)

    def list_options(self) -> list[list[str]]:
        """Return the options of sbatch, each as the list of its words."""
        user_options = _group_options(self.sbatch_arguments)
        time_limit = self.time_limit
        for words in user_options:
            if words[0].startswith("-t"):  # the short form of --time
                time_limit = "".join(words).removeprefix("-t")
        options = [
            f"--job-name={self.name}",
            f"--nodes={self.node_count}",
            "--ntasks-per-node=1",
            *self._list_gpu_options(),
            *([f"--time={self.time_limit}"] if self.time_limit else []),
            f"--signal=B:USR1@{_compute_warning_seconds(time_limit)}",
            "--requeue",
            "--no-kill",
            "--open-mode=append",
        ]
        return [[option] for option in options] + user_options

    def _list_gpu_options(self) -> list[str]:
        """Request the GPUs, and cores and memory for them: Slurm's default is one core per node."""
        if not self.gpu_count_per_node:
            return []
        names = {word.partition("=")[0] for word in self.sbatch_arguments}
        options = [f"--gpus-per-node={self.gpus_per_node}"]
        if not names & {"--cpus-per-task", "--cpus-per-gpu", "--exclusive"}:
            options.append(f"--cpus-per-task={_CPUS_PER_GPU * self.gpu_count_per_node}")
        if not names & {"--mem", "--mem-per-cpu", "--mem-per-gpu"}:
            options.append(f"--mem={_GIGABYTES_PER_GPU * self.gpu_count_per_node}G")
        return options

    def format_script(self) -> str:
        """Return a script that runs the sweep in the current directory with this interpreter."""
        command = [sys.executable, "-P", "-m", f"{__package__}.supervisor", *self.run_arguments]
        lines = [
            "#!/bin/sh",
            *(f"#SBATCH {' '.join(map(_quote_directive, words))}" for words in self.list_options()),
            f"cd {shlex.quote(str(Path.cwd()))} || exit",
            f"exec {shlex.join(command)}",
        ]
        return "\n".join(lines) + "\n"

    def submit(self) -> SubmittedJob | None:
        """Submit the job. Return None if sbatch queued nothing, as with `--test-only`."""
        # SBATCH_* variables override the script's directives, but not the command line.
        arguments = [word for words in self.list_options() for word in words]
        output = run_slurm_command(
            "sbatch", "--parsable", *arguments, input_text=self.format_script()
        )
        if not output:
            return None
        job_id, _, cluster = output.splitlines()[-1].partition(";")
        cluster_options = [f"--clusters={cluster}"] if cluster else []
        try:
            description = run_slurm_command("scontrol", *cluster_options, "show", "job", job_id)
        except InvalidInputError:  # the job is queued, so its id must still be reported
            description = ""
        log_match = re.search(r"^ *StdOut=(.*)", description, re.MULTILINE)
        return SubmittedJob(job_id, log_match[1] if log_match else "unknown")


def _group_options(arguments: list[str]) -> list[list[str]]:
    """Group each option in `arguments` with its value, if that is a separate word."""
    options: list[list[str]] = []
    for word in arguments:
        if word.startswith("-"):
            options.append([word])
        elif options and len(options[-1]) == 1 and "=" not in options[-1][0]:
            options[-1].append(word)
        else:  # sbatch would run it as the script
            raise InvalidInputError(f"Unexpected argument {word!r}: expected an sbatch option.")
    return options


def _quote_directive(word: str) -> str:
    """Quote `word` for an #SBATCH line. Unlike in a shell, a backslash escapes within any quotes."""
    if "\n" in word or "\r" in word:
        raise InvalidInputError(f"The sbatch option {word!r} must not contain a line break.")
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    return '"' + re.sub(r"""(["'\\])""", r"\\\1", word) + '"'


def _compute_warning_seconds(time_limit: str | None) -> int:
    """Return how long before `time_limit` the sweep stops: two minutes, or a quarter if less."""
    if time_limit is None or time_limit.upper() in ("UNLIMITED", "INFINITE"):
        return _WARNING_SECONDS
    if not (match := _TIME_LIMIT_PATTERN.fullmatch(time_limit)):
        raise InvalidInputError(
            f"--time {time_limit}: expected MINUTES, HOURS:MINUTES:SECONDS or DAYS-HOURS."
        )
    days, *fields = match.groups()
    units = (3600, 60, 1) if days or fields[2] else (60, 1, 0)
    seconds = 86400 * int(days or 0)
    seconds += sum(unit * int(field or 0) for unit, field in zip(units, fields, strict=True))
    return min(_WARNING_SECONDS, seconds // 4) or _WARNING_SECONDS  # 0 means no limit
