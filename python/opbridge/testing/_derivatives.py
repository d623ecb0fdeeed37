"""Decides which derivatives of an op are checked, and tells why the others are not."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from opbridge.testing._cases import Case, Parameter, is_inexact
from opbridge.testing._description import Description
from opbridge.testing._evaluation import Key, Order, Results
from opbridge.testing._report import Skip


def declared_orders(op: Description, sample: Case) -> list[Order]:
    """Order 1 is `op`'s own, order 2 is that of `op_backward`, and so on."""
    if not op.has_gradients:
        return []
    roots = {name: f"grad_{name}" for name, y in op.outputs.items() if y.has_gradient}
    orders = [Order(roots, [name for name, x, _ in sample.tensors() if x.has_gradient])]
    link = op.backward()
    while link is not None and link.has_gradients:
        orders.append(_next_order(orders[-1], link))
        link = link.backward()
    return orders


def _next_order(last: Order, link: Description) -> Order:
    leaves = [*last.leaves, *last.roots.values()]
    roots = {}
    for result in (f"grad_{name}" for name in last.leaves):
        if result not in link.outputs or link.outputs[result].has_gradient:
            roots[result] = _unused(f"grad_{result}", leaves)
    fixed = {name for name, parameter in link.inputs.items() if parameter.nograd}
    return Order(roots, [name for name in leaves if name not in fixed])


def _unused(name: str, taken: Sequence[str]) -> str:
    """Orders 2 and 3 can both have a `grad_grad_x`."""
    return _unused(f"{name}*", taken) if name in taken else name


def reachable_orders(
    orders: Sequence[Order], error_of: Callable[[Sequence[Order]], str]
) -> tuple[list[Order], list[Skip]]:
    """Drops the higher derivatives that the op refuses as undeclared.

    Only a call can tell, since they may pass through `saved` outputs or through Python.
    """
    kept, skipped = list(orders[:1]), []
    for number, order in enumerate(orders[1:], 2):
        errors = {name: error_of([*kept, replace(order, leaves=[name])]) for name in order.leaves}
        refused = {name: error for name, error in errors.items() if " is needed, but " in error}
        skipped += [Skip(str(Key(name, number)), error) for name, error in refused.items()]
        kept.append(replace(order, leaves=[name for name in order.leaves if name not in refused]))
    return kept, skipped


def undeclared(op: Description, sample: Case, results: Results) -> Iterator[Skip]:
    """The derivatives that the signatures leave out."""
    for name, parameter, x in sample.tensors():
        if is_inexact(x) and not parameter.has_gradient:
            yield Skip(str(Key(name, 1)), _why_none(parameter))
    link: Description | None = op
    number = 1
    while link is not None and link.has_gradients:
        yield from _undeclared_in(link, number, results)
        link, number = link.backward(), number + 1
    if number > 1:
        yield Skip(f"derivatives of order {number}", f"there is no {op.name}{'_backward' * number}")


def _undeclared_in(link: Description, number: int, results: Results) -> Iterator[Skip]:
    for name, y in link.outputs.items():
        key = Key(name.removeprefix("grad_") if number > 1 else name, number - 1)
        if not y.has_gradient and is_inexact(results.get(key)):
            yield Skip(f"derivatives of order {number} through '{name}'", _why_none(y))
    for name, x in link.inputs.items():
        if number > 1 and x.nograd:
            yield Skip(str(Key(name, number)), f"it is marked nograd in {link.name}")


def _why_none(parameter: Parameter) -> str:
    if parameter.nograd:
        return "it is marked nograd"
    return "it is written in place" if parameter.mut else "no backward declares it"


def demand_gradients(op: Description, sample: Case, results: Results) -> None:
    """A tensor of a sample that requires grad says that its caller will want the gradient."""
    parameters: Mapping[str, Parameter] = {**op.outputs, **{n: p for n, p, _ in sample.tensors()}}
    values = (y for key, y in results.items() if not key.order and not parameters[key.name].nograd)
    if not any(map(is_inexact, values)):
        return
    for name, parameter, x in sample.tensors():
        if x.requires_grad and not parameter.nograd and Key(name, 1) not in results:
            raise AssertionError(
                f"{op.name}: '{name}' requires grad in a sample, but the op has no backward for "
                f"it. {_way_out(op, name, parameter)}"
            )


def _way_out(op: Description, name: str, parameter: Parameter) -> str:
    if parameter.mut:
        return "It is written in place, so detach it in the sample."
    if name != parameter.name:
        return (
            f"Only a formula gives a list gradients. Write one, or mark '{parameter.name}' nograd."
        )
    backward = f"{op.name.split('::')[1]}_backward"
    if parameter.has_gradient:
        return f"Let {backward} take the gradient of an output."
    return f"Declare {backward} with an output grad_{name}, or mark '{name}' nograd."
