"""The autoscaler's status, read through Ray's private API. The autoscaling tests cover it."""

import json
import re
from dataclasses import dataclass

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.experimental.internal_kv import _internal_kv_get

_SYNTHETIC_NODE_TYPE = re.compile("node_[0-9a-f]{56}")


@dataclass(frozen=True)
class AutoscalerStatus:
    is_managed: bool
    """Whether an autoscaler launched the cluster's nodes."""
    is_launching: bool


def get_autoscaler_status() -> AutoscalerStatus:
    """Return the status of Ray's v1 or v2 autoscaler, which report through different APIs."""
    v1_report = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}").get(
        "autoscaler_report"
    )
    if v1_report:
        # Without an autoscaler the report still exists, with a synthetic type for each node.
        is_managed = any(
            not _SYNTHETIC_NODE_TYPE.fullmatch(node_type) for node_type in v1_report["active_nodes"]
        )
        return AutoscalerStatus(
            is_managed, bool(v1_report["pending_nodes"] or v1_report["pending_launches"])
        )
    v2_status = get_cluster_status(ray.get_runtime_context().gcs_address)
    is_managed = any(node.instance_id for node in v2_status.active_nodes + v2_status.idle_nodes)
    return AutoscalerStatus(is_managed, bool(v2_status.pending_nodes or v2_status.pending_launches))
