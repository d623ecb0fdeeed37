"""Chooses each product's precision by its error on the example, and reports those errors."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from opbridge import _native
from opbridge._compiler.calls import module_path, torch_name
from opbridge._compiler.narrowing import Choice, Narrowing
from opbridge._compiler.products import Identities, NarrowWeight, Product

#: The most that one product may lose, given exact operands, and the most that a result may.
_PRODUCT_LIMITS = {torch.int8: 0.04, torch.bfloat16: 0.01}
_RESULT_LIMITS = {torch.int8: 0.25, torch.bfloat16: 0.05}
#: The products' limits are lowered to each of these shares in turn, until the results pass.
_SHARES = (1, 1 / 2, 1 / 4, 1 / 8, 0)

_Compute = Callable[[Product, Any, Any], Any]


def error_of(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The norm of the differences, as a share of the norm of the expected values, which are second.

    Values that agree exactly are left out, so that a mask's huge fill hides nothing.
    """
    difference = size = 0.0
    for actual, expected in pairs:
        wide = torch.promote_types(expected.dtype, torch.float64)
        differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
        exact = torch.where(differs, expected, 0).to(wide)
        difference = math.hypot(difference, (torch.where(differs, actual, 0) - exact).norm())
        size = math.hypot(size, exact.norm())
    if difference == 0:
        return 0
    return difference / size if size > 0 and math.isfinite(difference) else math.inf


class _Runner(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, products: Mapping[fx.Node, Product], compute: _Compute
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._products, self._compute = products, compute

    def run_node(self, n: fx.Node) -> Any:
        if n not in self._products:
            return super().run_node(n)
        return self._compute(self._products[n], *self.fetch_args_kwargs_from_env(n))


class Accuracy:
    def __init__(
        self,
        module: fx.GraphModule,
        arguments: Mapping[fx.Node, Any],
        constants: Mapping[fx.Node, Any],
        result_count: int,
    ) -> None:
        """``arguments`` has the example, in the order of the compiled graph's arguments.

        The outputs after the first ``result_count`` are what the graph writes.
        """
        self._module, self._constants, self._result_count = module, constants, result_count
        self._arguments = {node: _as_traced(x, node) for node, x in arguments.items()}
        identities = Identities(module.graph, constants)
        found = (
            Product.of(node, identities) for node in module.graph.nodes if node not in identities
        )
        self._products = {product.node: product for product in found if product is not None}
        #: For each key and each dtype that it can take, the worst error of its products.
        self._errors: dict[Hashable, dict[torch.dtype, float]] = {}
        self._chosen: dict[Hashable, torch.dtype] = {}
        self._expected: Sequence[Any] = ()
        self._title = ""

    def choose(self, narrowest: Any, narrowing: Narrowing) -> None:
        """Fills ``narrowing``."""
        self._expected = self._run(lambda *call: self._measure(narrowest, *call))
        for share in _SHARES:
            self._chosen = {
                key: dtype
                for key, errors in self._errors.items()
                for dtype, error in reversed(errors.items())
                if error < share * _PRODUCT_LIMITS[dtype]
            }
            weights: dict[Hashable, NarrowWeight] = {}
            results = self._run(lambda *call: self._emulate(weights, *call))  # noqa: B023
            if max(self._output_errors(results)) <= _RESULT_LIMITS[narrowest]:
                break
        narrowing.update(
            {key: Choice(dtype, weights.get(key)) for key, dtype in self._chosen.items()}
        )
        self._title = f"precision {torch_name(narrowest)}"
        if share < 1:
            self._title += (
                f", with {'fewer' if share else 'no'} narrow products for the results' sake"
            )

    def report(self, graph: _native.Graph) -> str:
        """Runs the compiled graph."""
        with _same_draws():
            results = torch.ops.opbridge.run_graph.default(
                graph.digest, [*self._arguments.values()]
            )
        error, in_writes = self._output_errors(results)
        lines = [f"{self._title}: an error of {error:.1e} on the example"]
        if len(results) > self._result_count:
            lines[0] += f", and of {in_writes:.1e} in what it writes"
        for at, (actual, expected) in enumerate(zip(results, self._expected, strict=True)):
            if not _is_float(actual) and (count := int((actual != expected).sum())):
                lines[0] += f"; {count} of the {actual.numel()} values of output {at} differ"
        lines += [f"  {self._describe(product)}" for product in self._products.values()]
        return "\n".join(lines) + "\n"

    def _run(self, compute: _Compute) -> Any:
        values = {**self._constants, **self._arguments}
        with _same_draws(), torch.autocast("cpu", enabled=False):
            runner = _Runner(self._module, self._products, compute)
            inputs = self._module.graph.find_nodes(op="placeholder")
            return runner.run(*map(values.get, inputs), enable_io_processing=False)

    def _measure(self, narrowest: Any, product: Product, args: Any, kwargs: Any) -> Any:
        result = product.node.target(*args, **kwargs)  # type: ignore[operator]
        for dtype in product.dtypes_from(narrowest):
            errors = self._errors.setdefault(product.key, {})
            error = error_of([(_first(product.emulate(args, kwargs, dtype)), _first(result))])
            errors[dtype] = max(error, errors.get(dtype, 0))
        return result

    def _emulate(
        self, weights: dict[Hashable, NarrowWeight], product: Product, args: Any, kwargs: Any
    ) -> Any:
        dtype = self._dtype_of(product)
        if dtype is None:
            return product.node.target(*args, **kwargs)  # type: ignore[operator]
        if product.has_weight and product.key not in weights:
            weights[product.key] = product.narrow_weight(args, dtype)
        return product.emulate(args, kwargs, dtype)

    def _dtype_of(self, product: Product) -> torch.dtype | None:
        return None if product.obstacle() else self._chosen.get(product.key)

    def _output_errors(self, outputs: Sequence[Any]) -> tuple[float, float]:
        """That of the worst result, and that of all the written tensors together."""
        pairs = list(zip(outputs, self._expected, strict=True))
        results, written = (
            [pair for pair in part if _is_float(pair[0])]
            for part in (pairs[: self._result_count], pairs[self._result_count :])
        )
        return max((error_of([pair]) for pair in results), default=0), error_of(written)

    def _describe(self, product: Product) -> str:
        chosen = self._dtype_of(product)
        name = module_path(product.node) or product.node.name
        text = f"{name} ({product.kind}): {torch_name(chosen or product.dtype)}"
        if obstacle := product.obstacle():
            return f"{text}, since {obstacle}"
        errors = self._errors.get(product.key, {})
        if chosen is not None:
            text += f", error {errors[chosen]:.1e}"
        refused = itertools.takewhile(lambda dtype: dtype is not chosen, errors)
        return text + "".join(f"; {torch_name(x)} would lose {errors[x]:.1e}" for x in refused)


def _same_draws() -> Any:
    return torch.random.fork_rng(devices=[])


def _as_traced(x: Any, node: fx.Node) -> Any:
    """The graph's views rely on the strides that it was traced with."""
    if not isinstance(x, Tensor):
        return x
    traced: Any = node.meta["val"].stride()
    strides = [step if isinstance(step, int) else int(step.node.hint) for step in traced]
    x = x.detach()
    return x if list(x.stride()) == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _first(result: Any) -> Any:
    return result if isinstance(result, Tensor) else result[0]
