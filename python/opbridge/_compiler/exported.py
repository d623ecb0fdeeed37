"""What stands behind ``opbridge.compile``."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind

from opbridge._compiled import CompiledModule, compiled_module, share_state
from opbridge._compiler.epilogues import fuse_epilogues
from opbridge._compiler.importer import Importer
from opbridge._compiler.roles import Roles
from opbridge._compiler.sizes import SYMBOLIC, InexpressibleError
from opbridge._compiler.split import split
from opbridge._compiler.split_module import SplitModule
from opbridge._compiler.tracing import Traced
from opbridge._convention import Convention, describe_argument, describe_result, has_own_types
from opbridge._graph import GraphModule

_CAPTURED = "_opbridge_captured"


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        # Built-in functions and ops have no signature to read.
        has_signature = inspect.isfunction(function) or inspect.ismethod(function)
        self.forward = function if has_signature else lambda *inputs: function(*inputs)


def _named_arguments(arguments: inspect.BoundArguments) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.arguments.items():
        kind = arguments.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            yield from ((f"{name}_{at}", item) for at, item in enumerate(value))
        else:
            yield from value.items() if kind is inspect.Parameter.VAR_KEYWORD else [(name, value)]


class _Lowering:
    """The exported graph, made to take inputs and weights and to return only what is computed."""

    def __init__(self, traced: Traced, model: nn.Module, name: str, freeze: bool) -> None:
        program = traced.program
        self._traced, self._program, self._model, self._name = traced, program, model, name
        self._graph: fx.Graph = program.graph
        self._weights: dict[str, fx.Node] = {}
        self._constants: dict[fx.Node, Any] = {}
        signature = program.graph_signature
        self._written = [s.target for s in signature.output_specs if "MUTATION" in s.kind.name]
        self._state = dict(program.state_dict) | dict(program.constants)
        self._freeze = freeze
        placeholders = self._graph.find_nodes(op="placeholder")
        self._user_inputs = []
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            target = str(spec.target)
            is_weight = spec.kind in (InputKind.PARAMETER, InputKind.BUFFER)
            is_live = target in self._written or not (freeze or target in traced.literals)
            if spec.kind is InputKind.USER_INPUT:
                self._user_inputs.append(node)
            elif is_weight and is_live:
                self._weights[target] = node
            elif spec.kind is InputKind.CONSTANT_TENSOR and is_live:
                # A plain attribute, or a tensor in a closure, can be written as a weight can.
                own = f"{_CAPTURED}.{len(self._weights)}"
                self._weights[own], self._state[own] = node, self._state[target]
                self._written = [own if each == target else each for each in self._written]
            else:
                self._constants[node] = self._state.get(target, torch.empty(0))
        self._inputs = [node for node in self._user_inputs if _is_variable(node)]

    def convention(self, arguments: inspect.BoundArguments) -> Convention:
        output = self._graph.output_node()
        returned: Any = output.args[0]
        results: list[Any] = []
        updates: list[Any] = []
        for value, spec in zip(returned, self._program.graph_signature.output_specs, strict=True):
            if spec.kind is not OutputKind.TOKEN:
                (results if spec.kind is OutputKind.USER_OUTPUT else updates).append(value)
        computed = [value for value in results if isinstance(value, fx.Node)]
        output.args = ((*computed, *updates),)

        variables = map(_is_variable, self._user_inputs)
        names = [node.name for node in self._inputs] + list(self._weights)
        layouts = {name: node.meta["val"] for name, node in self._weights.items()}
        return Convention(
            parameters={
                name: describe_argument(value, variables)
                for name, value in _named_arguments(arguments)
            },
            positional=len(arguments.args),
            result=describe_result(self._program.call_spec.out_spec),
            literals={
                str(at): value for at, value in enumerate(results) if not isinstance(value, fx.Node)
            },
            writes=[names.index(str(target)) for target in self._written],
            transient=[name for name in layouts if name not in self._program.state_dict],
            strides={name: x.stride() for name, x in layouts.items() if not x.is_contiguous()},
        )

    def lower(self, convention: Convention, cuda_graph: bool) -> nn.Module:
        self._graph.eliminate_dead_code()
        fuse_epilogues(self._graph)
        roles = Roles(self._graph)
        outputs: Any = self._graph.output_node().args[0]
        ends = [*self._inputs, *self._weights.values(), *self._constants, *outputs]
        obstacles = {
            node: "it is no plain tensor" for node in ends if not roles.is_expressible(node)
        }
        obstacles = roles.reasons or obstacles

        if cuda_graph and obstacles:
            node, reason = next(iter(obstacles.items()))
            raise RuntimeError(
                f"{self._name}: node {node.name!r} cannot be captured in a CUDA graph, since "
                f"{reason}. Leave out cuda_graph."
            )

        importer = Importer(roles, self._name, cuda_graph)
        inputs = dict(zip(self._inputs, convention.input_names(), strict=True))
        checked = {node: name for node, name in inputs.items() if roles.is_expressible(node)}
        importer.add_inputs(checked)
        for condition, text in self._traced.assumptions(inputs):
            try:
                importer.add_check(condition, text)
            except InexpressibleError as reason:
                raise ValueError(
                    f"{self._name}: tracing assumed {text}, and {reason} cannot be checked. Leave "
                    "those axes out of dynamic_shapes, or use torch.compile."
                ) from None
        weights = [self._state[name] for name in self._weights]
        weights = [weight.detach().clone() for weight in weights] if self._freeze else weights

        net: CompiledModule | SplitModule
        if obstacles:
            net = self._split(roles, importer, convention, obstacles, weights)
        else:
            for name, node in self._weights.items():
                importer.add_weight(node, name)
            for node, tensor in self._constants.items():
                if node.users:
                    importer.add_constant(node, tensor)
            importer.add_nodes(self._graph.nodes)
            net = compiled_module(importer.compile(outputs, convention.to_json()), weights)
        if has_own_types(self._program.call_spec.out_spec):
            net._result_spec = self._program.call_spec.out_spec
        if not self._freeze:
            share_state(net, self._model)
        return net

    def _split(
        self,
        roles: Roles,
        gate: Importer,
        convention: Convention,
        obstacles: Mapping[fx.Node, str],
        weights: Sequence[Tensor],
    ) -> SplitModule:
        """The module passes its inputs, then its weights, then the constants."""
        order = [*self._inputs, *self._weights.values(), *self._constants]
        placeholders = self._graph.find_nodes(op="placeholder")
        constants = [
            x.detach().clone() if isinstance(x, Tensor) else x for x in self._constants.values()
        ]
        return SplitModule(
            self._name,
            convention,
            gate=GraphModule(gate.compile([]), []),
            gated=[
                (order.index(given), None)
                if isinstance(given, fx.Node)
                else (order.index(given.node), given.reading)
                for given in gate.inputs
            ],
            body=split(self._program.graph_module, roles, self._name),
            order=[order.index(node) if node in order else None for node in placeholders],
            weights=dict(zip(self._weights, weights, strict=True)),
            constants=constants,
            obstacles=[f"{node.name}: {reason}" for node, reason in obstacles.items()],
        )


def _is_variable(placeholder: fx.Node) -> bool:
    return isinstance(placeholder.meta.get("val"), (Tensor, *SYMBOLIC))


def compile_exported(
    model: Callable[..., Any],
    example_inputs: Any,
    dynamic_shapes: Any,
    freeze: bool,
    cuda_graph: bool,
) -> nn.Module:
    name = (
        type(model).__name__
        if isinstance(model, nn.Module)
        else getattr(model, "__name__", "graph")
    )
    module = model if isinstance(model, nn.Module) else _Function(model)
    signature = inspect.signature(module.forward)
    if isinstance(example_inputs, Mapping):
        arguments = signature.bind(**example_inputs)
    else:
        is_single = not isinstance(example_inputs, list | tuple)
        arguments = signature.bind(*([example_inputs] if is_single else example_inputs))
    lowering = _Lowering(Traced(module, arguments, dynamic_shapes), module, name, freeze)
    return lowering.lower(lowering.convention(arguments), cuda_graph)
