"""A real Slurm cluster of two nodes, each in a network namespace that reaches only the other."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from harness.sweep.slurm.commands import get_field

from .processes import wait_until

ADDRESSES = {"first": "192.0.2.1", "second": "192.0.2.2"}  # reserved for documentation
_PACKAGES = ["slurmctld", "slurmd", "slurm-client", "munge", "iproute2"]
_PROGRAMS = ["slurmctld", "slurmd", "sbatch", "munged", "ip"]
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=first({first})
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmdSpoolDir={directory}/%n
FirstJobId={first_job_id}
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
KillWait=60
ReturnToService=2
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
NodeName=first NodeAddr={first} CPUs=1 RealMemory=30000 Gres=gpu:1
NodeName=second NodeAddr={second} CPUs=1 RealMemory=30000 Gres=gpu:1
PartitionName=normal Nodes=ALL Default=YES GraceTime=300
PartitionName=graceless Nodes=ALL
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def install_slurm():
    """Install Debian's packages if needed, without starting their services now or at boot."""
    if all(map(shutil.which, _PROGRAMS)):
        return
    apt = ["apt-get", "-qq", "-y", "-o", "DPkg::Lock::Timeout=300", "--no-install-recommends"]
    subprocess.run([*apt, "update"], check=True)
    # Packages start and enable services through these programs. Only apt-get sees the mounts.
    script = """
        for name in invoke-rc.d update-rc.d deb-systemd-invoke deb-systemd-helper; do
            mount --bind /bin/true "$(command -v "$name")"
        done
        DEBIAN_FRONTEND=noninteractive exec "$@"
    """
    command = ["unshare", "--mount", "sh", "-ec", script, "sh", *apt, "install", *_PACKAGES]
    subprocess.run(command, check=True)


def _remove_ray_directories(first_job_id):
    for job_id in range(first_job_id, first_job_id + 100):
        shutil.rmtree(f"/tmp/ray-{job_id}", ignore_errors=True)


class SlurmCluster(ExitStack):
    """The node `first` also runs the controller, and is the login node."""

    def __enter__(self):
        install_slurm()
        with ExitStack() as stack:
            stack.push(super().__exit__)
            self._start()
            stack.pop_all()
        return self

    def _start(self):
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        self.directory.chmod(0o755)  # munged requires it for its socket
        self.variables = {"SLURM_CONF": str(self.directory / "slurm.conf")}
        self.namespaces = {host: f"{self.directory.name}-{host}" for host in ADDRESSES}
        first_job_id = 1_000_000 + secrets.randbelow(1_000_000)  # a job id names Ray's directory
        self.callback(_remove_ray_directories, first_job_id)
        (self.directory / "slurm.conf").write_text(
            _CONFIGURATION.format(directory=self.directory, first_job_id=first_job_id, **ADDRESSES)
        )
        self._create_network()
        (self.directory / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        key = self.directory / "munge.key"
        key.touch(0o600)
        key.write_bytes(secrets.token_bytes(128))
        files = [f"--{name}-file={self.directory}/munge.{name}" for name in ("key", "pid", "seed")]
        socket = self.directory / "munge.socket"
        self._start_daemon("first", "munged", "--foreground", f"--socket={socket}", *files)
        wait_until(socket.exists)
        self._start_daemon("first", "slurmctld", "-D")
        self.reset()

    def reset(self):
        """Cancel all jobs, start each node that is not running, and wait until both are idle."""
        for host in ADDRESSES:
            if not self.find_processes(host, "slurmd -D"):
                self._start_daemon(host, "slurmd", "-D")
        self.run("scancel", "--me")
        wait_until(lambda: self.run("sinfo", "-h", "-p", "normal", "-o", "%D %T") == "2 idle")

    def _create_network(self):
        for host, namespace in self.namespaces.items():
            subprocess.run(["ip", "netns", "add", namespace], check=True)
            self.callback(subprocess.run, ["ip", "netns", "delete", namespace], check=True)
            self.callback(self._kill_processes, host)
        first, second = self.namespaces.values()
        commands = [f"-n {first} link add eth0 type veth peer name eth0 netns {second}"]
        for host, namespace in self.namespaces.items():
            commands += [
                f"-n {namespace} address add {ADDRESSES[host]}/24 dev eth0",
                f"-n {namespace} link set eth0 up",
                f"-n {namespace} link set lo up",
            ]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)

    def _wrap_command(self, host, command):
        """Return `command` for `host`, with its network, its hostname and the cluster's /etc/hosts."""
        hosts_file = self.directory / f"{host}.hosts"
        if not hosts_file.exists():  # as on Debian, a node's own name resolves to loopback
            addresses = {"localhost": "127.0.0.1"} | ADDRESSES | {host: "127.0.1.1"}
            hosts_file.write_text("".join(f"{ip} {name}\n" for name, ip in addresses.items()))
        script = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        namespaces = ["nsenter", f"--net=/run/netns/{self.namespaces[host]}", "unshare", "-um"]
        return [*namespaces, "sh", "-c", script, host, *map(str, [hosts_file, *command])]

    def _start_daemon(self, host, *command):
        with (self.directory / f"{host}-{command[0]}.log").open("a") as log:
            process = subprocess.Popen(
                self._wrap_command(host, command),
                env=os.environ | self.variables,
                stdout=log,
                stderr=log,
            )
        self.callback(process.wait)
        self.callback(process.kill)

    def _list_pids(self, host):
        output = subprocess.check_output(["ip", "netns", "pids", self.namespaces[host]])
        return [*map(int, output.split())]

    def _kill_processes(self, host, spared_pids=frozenset()):
        while pids := set(self._list_pids(host)) - spared_pids:
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def find_processes(self, host, text):
        """Return the processes of `host` whose command line contains `text`."""
        processes = []
        for pid in self._list_pids(host):
            with suppress(psutil.Error):
                if text in " ".join((process := psutil.Process(pid)).cmdline()):
                    processes.append(process)
        return processes

    def fail_node(self, host):
        """Kill slurmd and the jobs of `host`, and mark it down without waiting for Slurm's timeout."""
        names = ("munged", "slurmctld", "slurmscriptd")
        self._kill_processes(
            host, {p.pid for name in names for p in self.find_processes(host, name)}
        )
        self.run("scontrol", "update", f"NodeName={host}", "State=DOWN", "Reason=Not responding")

    def run(self, *command, status=0):
        """Run `command` on the login node, and return its output and errors."""
        result = subprocess.run(
            self._wrap_command("first", command),
            env=os.environ | self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == status, result.stdout
        return result.stdout.strip()

    def get_job_field(self, job_id, name):
        return get_field(self.run("scontrol", "show", "job", job_id), name)
