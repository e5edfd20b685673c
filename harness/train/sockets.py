"""Selection of the network interface for collective communication."""

import ipaddress
import socket

import psutil


def get_loopback_variables() -> dict[str, str]:
    """Return environment variables that bind Gloo and NCCL to the loopback interface."""
    name = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}


def get_interface_variables(host: str) -> dict[str, str]:
    """Return environment variables that select the interface with the address `host`.

    By default Gloo uses the hostname, which may resolve to loopback.
    """
    if ipaddress.ip_address(host).is_loopback:
        return get_loopback_variables()
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}
