"""Runs ops on DTensors: on each rank's own rows if the op allows it, and otherwise replicated."""

import importlib.abc
import json
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULE = "torch.distributed.tensor"
_ops: dict[str, dict[str, Any]] = {}


def after_load(state: str) -> None:
    if not _ops and _MODULE not in sys.modules:
        sys.meta_path.insert(0, _ImportWatcher())
    _ops.update({op["name"]: op for op in json.loads(state)["ops"]})
    if _MODULE in sys.modules:
        _register()


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Importing DTensor takes a second, so the ops wait until someone else does."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others: list[Any] = [
            finder for finder in sys.meta_path if not isinstance(finder, _ImportWatcher)
        ]
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec: Any = next(filter(None, specs))
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register()

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def _register() -> None:
    import torch

    handlers = sys.modules[_MODULE].DTensor._op_dispatcher._custom_op_handlers
    for name in list(_ops):  # Another thread may be loading more.
        namespace, op = name.split("::")
        handlers[getattr(getattr(torch.ops, namespace), op).default] = _run


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _ShardedCall(op, args, kwargs).run()


class _ShardedCall:
    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        import torch
        from torch.distributed import tensor

        self.torch, self.api, self.op = torch, tensor, op
        self.facts = _ops[op.name()]
        arguments = op._schema.arguments
        self.values = (
            dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        )
        self.trailing = {
            a.name: axes for a, axes in zip(arguments, self.facts["inputs"], strict=True)
        }
        self.written = {a.name for a in arguments if a.alias_info is not None}
        #: Those that are written come first, so that their sharding wins.
        self.tensors = sorted(
            ((name, x) for name, value in self.values.items() for x in self._tensors_in(value)),
            key=lambda pair: pair[0] not in self.written,
        )
        self.mesh = self._find_mesh()
        rows = [x.shape[: max(x.dim() - self.trailing[name], 0)] for name, x in self._row_tensors()]
        self.leading = torch.broadcast_shapes(*rows)
        if not self.facts["broadcast"] and any(shape != self.leading for shape in rows):
            raise RuntimeError(f"{op.name()}: '...' differs between its tensors: {rows}.")
        #: For each axis of the mesh, the axis of `...` that it splits, counted from the end.
        self.split = [self._find_split(axis) for axis in range(self.mesh.ndim)]

    def _tensors_in(self, value: Any) -> list[Any]:
        items = value if isinstance(value, list | tuple) else [value]
        return [item for item in items if isinstance(item, self.torch.Tensor)]

    def _row_tensors(self) -> list[tuple[str, Any]]:
        return [(name, x) for name, x in self.tensors if self.trailing[name] is not None]

    def _find_mesh(self) -> Any:
        meshes = {getattr(x, "device_mesh", None) for _, x in self.tensors}
        if len(meshes) > 1:
            raise RuntimeError(
                f"{self.op.name()}: its tensors must all be DTensors on one mesh. Wrap the others "
                "with distribute_tensor or DTensor.from_local."
            )
        return meshes.pop()

    def _find_split(self, mesh_axis: int) -> int | None:
        for name, x in self._row_tensors() if self.facts["splits_rows"] else []:
            placement = x.placements[mesh_axis]
            if type(placement) is not self.api.Shard:
                continue
            axis: int = placement.dim - (x.dim() - self.trailing[name])
            if axis < 0 and self.leading[axis] != 1 and x.shape[placement.dim] != 1:
                return axis
        return None

    def _placements(self, shape: Any, trailing: int | None, unsplit: Any) -> list[Any]:
        """`unsplit` is for the mesh axes that split the rows, but not this tensor."""

        def along(axis: int | None) -> Any:
            if axis is None:
                return self.api.Replicate()
            dim = -1 if trailing is None else len(shape) - trailing + axis
            return self.api.Shard(dim) if dim >= 0 and shape[dim] != 1 else unsplit

        return [along(axis) for axis in self.split]

    def _moved(self, name: str, x: Any) -> Any:
        wanted = self._placements(x.shape, self.trailing[name], self.api.Replicate())
        return x if list(x.placements) == wanted else x.detach().redistribute(self.mesh, wanted)

    def _wrap(self, local: Any, trailing: int | None) -> Any:
        if local is None:
            return None
        shape = local.shape
        if trailing is not None:
            shape = self.leading + local.shape[local.dim() - trailing :]
        stride = local.stride()
        if shape != local.shape:
            order = local.dim_order()
            stride = self.torch.empty_permuted(shape, order, device="meta").stride()
        placements = self._placements(shape, trailing, self.api.Partial())
        return self.api.DTensor.from_local(local, self.mesh, placements, shape=shape, stride=stride)

    def run(self) -> Any:
        pairs = [(name, x, self._moved(name, x)) for name, x in self.tensors]
        local: dict[str, Any] = {name: [] for name, _ in self.tensors}
        for name, _, moved in pairs:
            local[name].append(moved._local_tensor)
        for name, items in local.items():
            local[name] = items if isinstance(self.values[name], list | tuple) else items[0]
        results = self.op(**self.values | local)
        for name, x, moved in pairs:
            if name in self.written and moved is not x:
                x._local_tensor.copy_(moved.redistribute(self.mesh, x.placements)._local_tensor)
        outputs = self.facts["outputs"]
        if len(outputs) == 1:
            return self._wrap(results, outputs[0])
        return tuple(map(self._wrap, results, outputs)) if outputs else None
