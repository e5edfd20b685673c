"""Start an additional node on loopback: python worker_node.py ADDRESS NAME

`ray start` cannot add a node while Ray is restricted to loopback, so this starts one as Ray's
`cluster_utils` does, in the harness's guarded environment.
"""

import os
import signal
import sys

from harness.sweep.ray.environment import create_scratch_directory, prepare_node_variables

with create_scratch_directory() as scratch:
    os.environ.update(prepare_node_variables(scratch, loopback=True))
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100_000_000}
    ports = dict.fromkeys(
        ("min_worker_port", "max_worker_port", "node_manager_port", "dashboard_agent_listen_port"),
        0,
    )
    node = Node(
        RayParams(gcs_address=sys.argv[1], node_name=sys.argv[2], **sizes, **ports), head=False
    )
    print("Ray runtime started")
    signal.pause()
