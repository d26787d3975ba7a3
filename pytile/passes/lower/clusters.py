"""Keeps every block of a cluster alive while another may still signal it or write to it."""

from dataclasses import replace

from pytile.ir.function import Kernel
from pytile.ir.statements import Invoke
from pytile.ir.walk import statements
from pytile.passes.place import Setting


def add_final_cluster_barrier(kernel: Kernel, setting: Setting) -> Kernel:
    calls = (stmt.intrinsic for stmt in statements(kernel.body) if isinstance(stmt, Invoke))
    if kernel.cluster == (1, 1, 1) or not any(call.reaches_cluster and not call.is_awaited for call in calls):
        return kernel
    return replace(kernel, body=(*kernel.body, Invoke("sync_cluster")))
