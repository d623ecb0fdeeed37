"""Makes a module of one trace: one native graph if it can be, or else several."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export.graph_signature import InputKind, OutputKind

from opbridge._compiled import CompiledModule, compiled_module
from opbridge._compiler.accuracy import Accuracy
from opbridge._compiler.aliasing import refuse_writes_to_shared_state
from opbridge._compiler.calls import draws_at_random
from opbridge._compiler.constants import Constants
from opbridge._compiler.dense_layers import make_dense_layers
from opbridge._compiler.effects import has_effect
from opbridge._compiler.faithful import place_of
from opbridge._compiler.importer import Importer
from opbridge._compiler.narrowing import Narrowing
from opbridge._compiler.options import Options
from opbridge._compiler.roles import Roles
from opbridge._compiler.sizes import SYMBOLIC, InexpressibleError, translate
from opbridge._compiler.small_sizes import SmallSizes
from opbridge._compiler.split import split
from opbridge._compiler.split_module import SplitModule
from opbridge._compiler.tracing import Traced
from opbridge._convention import (
    Convention,
    describe_argument,
    describe_result,
    describe_sequences,
    has_own_types,
)
from opbridge._graph import GraphModule

_CAPTURED = "_opbridge_captured"


@dataclasses.dataclass(frozen=True)
class Request:
    """What all the traces of one compile share."""

    name: str
    arguments: inspect.BoundArguments
    options: Options
    constants: Constants = dataclasses.field(default_factory=Constants)
    narrowing: Narrowing = dataclasses.field(default_factory=Narrowing)


class Lowering:
    """The exported graph, made to take inputs and weights and to return only what is computed."""

    def __init__(self, traced: Traced, request: Request) -> None:
        self._traced, self._program, self._request = traced, traced.program, request
        self._graph: fx.Graph = traced.program.graph
        self._weights: dict[str, fx.Node] = {}
        self._constants: dict[fx.Node, Any] = {}
        #: The model's own tensors, by their names as weights.
        self.weights: dict[str, Tensor] = {}
        self.small_sizes = SmallSizes(traced)
        self._accuracy: Accuracy | None = None
        self._user_inputs = user_inputs = self._sort_placeholders()
        self._inputs = [node for node in user_inputs if _is_variable(node)]
        #: The placeholders' names, in the order of the graph's arguments.
        self.argument_names = [node.name for node in [*self._inputs, *self._weights.values()]]
        self.convention = self._arrange(user_inputs)
        if request.options.narrow_dtype is not None:
            make_dense_layers(self._graph, self._constants)
        self._graph.eliminate_dead_code(lambda node: has_effect(node) or node.is_impure())
        self._refuse_writes_to_shared_state()
        self._roles = Roles(self._graph, cuda_graph=self._request.options.cuda_graph)
        self._outputs: Any = self._graph.output_node().args[0]
        #: Why it cannot be one native graph.
        self.obstacles = self._find_obstacles()

    def _sort_placeholders(self) -> list[fx.Node]:
        """Returns those that stand for the model's arguments."""
        original = self._traced.recording.noticed.original
        constants = {target: original(x) for target, x in self._program.constants.items()}
        state = self._program.state_dict | constants
        written, user_inputs = self._written(), []
        written_ids = {id(state[target]) for target in written if target in state}
        placeholders = self._graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, self._program.graph_signature.input_specs, strict=True):
            target = str(spec.target)
            is_fixed = self._request.options.freeze or target in self._traced.literals
            is_second_name = not node.users and id(state.get(target)) in written_ids
            is_live = target in written or not (is_fixed or is_second_name)
            if spec.kind is InputKind.USER_INPUT:
                user_inputs.append(node)
            elif is_live and isinstance(state.get(target), Tensor):
                # A plain attribute, or a tensor in a closure, can be written as a weight can.
                is_captured = spec.kind is InputKind.CONSTANT_TENSOR
                name = f"{_CAPTURED}.{len(self._weights)}" if is_captured else target
                self._weights[name], self.weights[name] = node, state[target]
            else:
                self._constants[node] = state.get(target, torch.empty(0))
        return user_inputs

    def _written(self) -> list[str]:
        specs = self._program.graph_signature.output_specs
        return [str(spec.target) for spec in specs if "MUTATION" in spec.kind.name]

    def _arrange(self, user_inputs: Sequence[fx.Node]) -> Convention:
        output = self._graph.output_node()
        returned: Any = output.args[0]
        results: list[Any] = []
        updates: list[Any] = []
        for value, spec in zip(returned, self._program.graph_signature.output_specs, strict=True):
            if spec.kind is not OutputKind.TOKEN:
                (results if spec.kind is OutputKind.USER_OUTPUT else updates).append(value)
        computed = [value for value in results if isinstance(value, fx.Node)]
        output.args = ((*computed, *updates),)

        variables = map(_is_variable, user_inputs)
        names = [node.name for node in self._inputs] + list(self._weights)
        arguments = dict(_named_arguments(self._request.arguments))
        parameters = {name: describe_argument(x, variables) for name, x in arguments.items()}
        constants = (name for name, leaves in parameters.items() if None not in leaves.values())
        return Convention(
            parameters=parameters,
            sequences=[(name, describe_sequences(arguments[name])) for name in constants],
            positional=len(self._request.arguments.args),
            result=describe_result(self._program.call_spec.out_spec),
            literals={
                str(at): value for at, value in enumerate(results) if not isinstance(value, fx.Node)
            },
            writes=[names.index(target) for target in self._written()],
            transient=[name for name in self.weights if name not in self._program.state_dict],
            strides={
                name: node.meta["val"].stride()
                for name, node in self._weights.items()
                if not node.meta["val"].is_contiguous()
            },
        )

    def _refuse_writes_to_shared_state(self) -> None:
        """Batch norm's writes, for one, show only now that the ops are taken apart."""
        state = {node: self.weights[name] for name, node in self._weights.items()} | self._constants
        written = [self._weights[name] for name in self._written() if name in self._weights]
        refuse_writes_to_shared_state(self._request.name, state, written)

    def _find_obstacles(self) -> Mapping[fx.Node, str]:
        ends = [*self._inputs, *self._weights.values(), *self._constants, *self._outputs]
        obstacles = self._roles.reasons or {
            node: "it is no plain tensor" for node in ends if not self._roles.is_expressible(node)
        }
        sources = self._roles.sources.values()
        obstacles = obstacles or {
            source.node: "its strides vary" for source in sources if source.reading[0] != "size"
        }
        if self._request.options.cuda_graph and obstacles:
            node, reason = next(iter(obstacles.items()))
            raise RuntimeError(
                f"{self._request.name}: node {node.name!r} cannot be captured in a CUDA graph, "
                f"since {reason}. Leave out cuda_graph."
            )
        return obstacles

    def choose_precisions(self, example: Sequence[Any]) -> None:
        """For this graph and its alternatives. ``example`` has the leaves of the arguments."""
        name, options = self._request.name, self._request.options
        if self._roles.device.type != "cpu":
            raise options.refusal(f"{name} runs on {self._roles.device.type}, not on the CPU")
        for node, reason in self.obstacles.items():
            raise options.refusal(f"{name} runs node {node.name!r} in PyTorch, since {reason}")
        arguments = dict(zip(self._user_inputs, example, strict=True))
        arguments = {node: arguments[node] for node in self._inputs}
        arguments |= {node: self.weights[path] for path, node in self._weights.items()}
        count = len(self._outputs) - len(self.convention.writes)
        self._accuracy = Accuracy(self._program.graph_module, arguments, self._constants, count)
        self._accuracy.choose(options.narrow_dtype, self._request.narrowing)

    def draws_at_random(self) -> bool:
        return any(map(draws_at_random, self._graph.nodes))

    def _check_stands_in_for(self, main: "Lowering") -> None:
        if list(map(place_of, self.weights.values())) != list(map(place_of, main.weights.values())):
            raise ValueError("the model then reads other tensors")
        if self.convention.writes != main.convention.writes:
            raise ValueError("the model then writes other tensors")
        if not main.obstacles and (self.obstacles or self.convention != main.convention):
            raise ValueError("the model then has another kind of result, or needs Python")

    def _gate(self, constants: Constants) -> Importer:
        """A graph with the inputs, and the checks of their sizes."""
        importer = Importer(
            self._roles, self._request.name, self._request.options.cuda_graph, constants
        )
        names = dict(zip(self._inputs, self.convention.input_names(), strict=True))
        importer.add_inputs({x: name for x, name in names.items() if self._roles.is_expressible(x)})

        def describe(term: Any) -> str:
            return self._traced.describe(term, names)

        for condition, text in self.small_sizes.checks(importer.symbol, describe):
            importer.add_check(condition, text)
        for condition in self._traced.assumptions():
            try:
                importer.add_check(translate(condition, importer.symbol), describe(condition))
            except InexpressibleError as reason:
                raise ValueError(
                    f"{self._request.name}: tracing assumed {describe(condition)}, and {reason} "
                    "cannot be checked. Leave those axes out of dynamic_shapes, or use "
                    "torch.compile."
                ) from None
        return importer

    def _import(self) -> Importer:
        if self._request.narrowing.apply(self._graph, self._constants):
            self._roles = Roles(self._graph)
        importer = self._gate(self._request.constants)
        for name, node in self._weights.items():
            importer.add_weight(node, name)
        for node, tensor in self._constants.items():
            if node.users or node.meta.get("is_scales"):
                importer.add_constant(node, tensor)
        importer.add_nodes(self._graph.nodes)
        importer.set_writes(self.convention.writes)
        return importer

    def _own_weights(self) -> dict[str, Tensor]:
        if not self._request.options.freeze:
            return self.weights
        return {name: self._request.constants.with_storage(x) for name, x in self.weights.items()}

    def as_alternative(self, main: "Lowering", untracked: Sequence[int]) -> Any:
        """In the form that ``main.build`` takes."""
        self._check_stands_in_for(main)
        if main.obstacles:
            convention = dataclasses.replace(self.convention, untracked=untracked)
            return self._with_result_types(self._split(convention, {}, ()))
        return self._import().describe(self._outputs)

    def build(
        self, convention: Convention, alternatives: Sequence[Any]
    ) -> CompiledModule | SplitModule:
        if self.obstacles:
            return self._with_result_types(
                self._split(convention, self._own_weights(), alternatives)
            )
        importer = self._import()
        graph = importer.compile(self._outputs, convention.to_json(), alternatives)
        if self._accuracy is not None:
            # The report is part of the graph, and is of the kernels that really run.
            importer.set_accuracy(self._accuracy.report(graph))
            del graph
            graph = importer.compile(self._outputs, convention.to_json(), alternatives)
        return self._with_result_types(compiled_module(graph, list(self._own_weights().values())))

    def _with_result_types(self, net: CompiledModule | SplitModule) -> CompiledModule | SplitModule:
        if has_own_types(self._program.call_spec.out_spec):
            net._result_spec = self._program.call_spec.out_spec
        return net

    def _split(
        self,
        convention: Convention,
        weights: Mapping[str, Tensor],
        alternatives: Sequence[SplitModule],
    ) -> SplitModule:
        """The module passes its inputs, then its weights, then the constants."""
        order = [*self._inputs, *self._weights.values(), *self._constants]
        placeholders = self._graph.find_nodes(op="placeholder")
        gate = self._gate(Constants())
        return SplitModule(
            self._request.name,
            convention,
            gate=GraphModule(gate.compile([]), []),
            gated=[
                (order.index(given), None)
                if isinstance(given, fx.Node)
                else (order.index(given.node), given.reading)
                for given in gate.inputs
            ],
            body=split(self._program.graph_module, self._roles, self._request.name),
            order=[order.index(node) if node in order else None for node in placeholders],
            weights=weights,
            constants=list(map(self._request.constants.with_storage, self._constants.values())),
            obstacles=[f"{node.name}: {reason}" for node, reason in self.obstacles.items()],
            alternatives=alternatives,
        )


def _named_arguments(arguments: inspect.BoundArguments) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.arguments.items():
        kind = arguments.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            yield from ((f"{name}_{at}", item) for at, item in enumerate(value))
        else:
            yield from value.items() if kind is inspect.Parameter.VAR_KEYWORD else [(name, value)]


def _is_variable(placeholder: fx.Node) -> bool:
    return isinstance(placeholder.meta.get("val"), (Tensor, *SYMBOLIC))
