"""A real Ray cluster on loopback."""

import json
import secrets
import sys
from contextlib import ExitStack
from pathlib import Path

from .processes import Command, find_free_port


def _make_visible_gpu_variables(count):
    """Expose `count` GPUs. The tests hide all GPUs, and Ray rejects more than are visible."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}


def make_fake_gpu_variables(count, **variables):
    directory = Path(__file__).with_name("fake_gpu_site")
    return (
        {"PYTHONPATH": str(directory), "FAKE_GPU_COUNT": str(count)}
        | _make_visible_gpu_variables(count)
        | variables
    )


class Cluster(ExitStack):
    def __init__(self):
        super().__init__()
        self.port = find_free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}

    def _wait_for_startup(self, node):
        self.enter_context(node).wait_until(lambda: "Ray runtime started" in node.output)
        return node

    def start_head(self, cpus=1, gpus=0, env=None, extra_arguments=()):
        """Start the head node. Its `gpus` are only logical resources unless `env` fakes GPUs."""
        sizes = [f"--num-cpus={cpus}", f"--num-gpus={gpus}", "--object-store-memory=100000000"]
        # Concurrent clusters must not bind the same fixed ports.
        ports = [
            f"--port={self.port}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--dashboard-agent-listen-port=0",
        ]
        health_check_variables = {"RAY_health_check_period_ms": "1000"}  # fast failure detection
        arguments = ["node", "--head", "--node-name=first", *sizes, *ports, *extra_arguments]
        return self._wait_for_startup(
            Command(
                *arguments,
                env=self.env
                | health_check_variables
                | _make_visible_gpu_variables(gpus)
                | (env or {}),
            )
        )

    def start_autoscaling_head(self, resources, env, version):
        """Start a head without CPUs. Ray's test provider adds a node with `resources` on demand."""
        head_id = "f" * 51 + "0" * 5
        node_types = {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "added": {
                "resources": resources | {"object_store_memory": 100_000_000},
                "node_config": {},
                "max_workers": 1,
            },
        }
        provider = {
            "type": "external",  # the built-in type needs a file that Ray's wheel lacks
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "gcs_address": self.address,
            "head_node_id": head_id,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        }
        config = {
            "cluster_name": "test",
            "max_workers": 1,
            "provider": provider,
            "available_node_types": node_types,
            "head_node_type": "ray.head.default",
            "upscaling_speed": 1.0,
            "idle_timeout_minutes": 10,
            "auth": {},
            "docker": {},
            "file_mounts": {},
            "cluster_synced_files": [],
            "initialization_commands": [],
            "setup_commands": [],
            "head_setup_commands": [],
            "worker_setup_commands": [],
            "head_start_ray_commands": [],
            "worker_start_ray_commands": [],
        }
        path = Path("autoscaling.json").absolute()
        path.write_text(json.dumps(config))
        env = env | {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_FAKE_CLUSTER": "1"}
        env["RAY_OVERRIDE_NODE_ID_FOR_TESTING"] = head_id
        if version == 2:
            env |= {"RAY_enable_autoscaler_v2": "1", "RAY_CLOUD_INSTANCE_ID": head_id}
        return self.start_head(cpus=0, env=env, extra_arguments=[f"--autoscaling-config={path}"])

    def add_node(self, name, env=None, prefix=()):
        program = [*prefix, sys.executable, "-P", Path(__file__).with_name("worker_node.py")]
        return self._wait_for_startup(
            Command(self.address, name, env=self.env | (env or {}), program=program)
        )

    def run(self, *arguments):
        return Command("run", *arguments, "--address", self.address, env=self.env)
