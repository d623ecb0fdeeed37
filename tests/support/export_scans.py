"""Keeps the time of an export from growing with the hundreds of namespaces that tests make."""

import threading

import torch
from torch._export import utils


def scan_the_dispatcher_once_for_each_export():
    """PyTorch scans all of it again for each namespace, though only the first scan finds more."""
    scan, collect = utils._materialize_cpp_cia_ops, utils._collect_all_valid_cia_ops_for_namespace
    state = threading.local()

    def collect_in(namespace):
        first = next((name for name in torch.ops._dir if name != "aten"), None)
        state.has_scanned = namespace.name not in ("aten", first)
        try:
            return collect(namespace)
        finally:
            state.has_scanned = False

    utils._collect_all_valid_cia_ops_for_namespace = collect_in
    utils._materialize_cpp_cia_ops = lambda: getattr(state, "has_scanned", False) or scan()
