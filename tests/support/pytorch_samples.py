"""PyTorch's samples for all its ops and modules, as cases to compare with eager mode."""

import itertools
import random

import torch
from torch import Tensor, nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

from support.differential import Case

#: One gives values that nobody wrote, and the other crashes in eager mode on a length of 0.
LEFT_OUT = ("empty", "flash_attention_for_cpu")
SUBJECTS = {info.full_name: info for info in op_db if not any(x in info.name for x in LEFT_OUT)}
SUBJECTS |= {info.name: info for info in module_db if not info.is_lazy}
PRECISIONS = ["float32", "bfloat16", "int64", "autocast"]
#: An entry, whether sizes vary, and a precision.
SETTINGS = list(itertools.product(["compile", "backend"], [False, True], PRECISIONS))
#: Calls that eager mode takes, and that a graph refuses.
REFUSALS = {
    "instance_norm": "must have at least one element",
    "InstanceNorm": "must have at least one element",
    "scaled_dot_product_attention": "cannot be checked",  # The heads' size varies.
}
#: Of an op's, where sizes are fixed. Where they vary, a case takes several traces and has one.
MOST_SAMPLES = 2


class Applied(nn.Module):
    """Calls an op or a module with a sample, whose tensors become its inputs."""

    def __init__(self, subject, args, kwargs):
        super().__init__()
        self.subject = subject
        leaves, spec = pytree.tree_flatten((args, kwargs), lambda x: isinstance(x, torch.Size))
        places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        tensors = [leaves[at] for at in places]
        others = [None if at in places else leaf for at, leaf in enumerate(leaves)]

        def fill(inputs):
            given = dict(zip(places, inputs, strict=True))
            return pytree.tree_unflatten([given.get(*item) for item in enumerate(others)], spec)

        self.fill, self.tensors = fill, lambda: tensors

    def forward(self, *inputs):
        args, kwargs = self.fill(inputs)
        return self.subject(*args, **kwargs)


def _calls(info, dtype, rng, count, with_gradients):
    torch.manual_seed(0)
    if hasattr(info, "module_cls"):
        training = rng.random() < 0.6
        samples = info.module_inputs_func(info, "cpu", dtype, False, training)
        sample = rng.choice([each for each in samples if each.forward_input])
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
        return [Applied(module, given.args, given.kwargs)]
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=with_gradients))
    return [
        Applied(info.op, (sample.input, *sample.args), sample.kwargs)
        for sample in rng.sample(samples, min(count, len(samples)))
    ]


def _maker(tensors, axes, length, with_gradients):
    def fresh(x, varying):
        needs_gradient, x = x.requires_grad, x.detach()
        for axis in varying if length is not None else ():
            x = x.narrow(axis, 0, length)
        return x.clone().requires_grad_(needs_gradient and with_gradients)

    return lambda: [fresh(*pair) for pair in zip(tensors, axes, strict=True)]


def _is_cast(call):
    """Where autocast changes nothing, the float32 case covers it."""

    def dtypes(enabled):
        with torch.autocast("cpu", enabled=enabled):
            results = call(*[x.detach().clone() for x in call.tensors()])
        return [getattr(x, "dtype", None) for x in pytree.tree_leaves(results)]

    try:
        return dtypes(True) != dtypes(False)
    except (RuntimeError, AssertionError):  # The second is for an op that needs a GPU.
        return False


def cases(name, entry, varies, precision):
    info, rng = SUBJECTS[name], random.Random(f"{name} {entry} {varies} {precision}")
    dtype = getattr(torch, precision.replace("autocast", "float32"))
    is_module = hasattr(info, "module_cls")
    if not (dtype.is_floating_point if is_module else dtype in info.supported_dtypes("cpu")):
        return
    with_gradients = entry == "backend" and dtype.is_floating_point
    with_gradients &= is_module or (info.supports_autograd and dtype in info.backward_dtypes)
    try:
        calls = _calls(info, dtype, rng, 1 if varies else MOST_SAMPLES, with_gradients)
    except (RuntimeError, IndexError):  # Some modules' samples cannot be made in bfloat16.
        return
    for call in calls:
        # Autocast reaches into pinv's own kernel in eager mode. A trace keeps it in float32.
        if precision == "autocast" and ("pinv" in name or not _is_cast(call)):
            continue
        tensors = call.tensors()
        if is_module and with_gradients and tensors and tensors[0].is_floating_point():
            tensors[0] = tensors[0].detach().requires_grad_()
        # All the axes of one length vary together.
        plain = [x for x in tensors if x.layout == torch.strided]
        size = rng.choice([size for x in plain for size in x.shape if size > 2] or [None])
        if varies and (size is None or len(plain) < len(tensors)):
            continue
        axes = [[at for at, own in enumerate(x.shape) if own == size] for x in tensors]
        lengths = [None] + ([size - 1] + [1, 0] * (entry == "compile") if varies else [])
        makers = [_maker(tensors, axes, length, with_gradients) for length in lengths]
        refusals = next((text for part, text in REFUSALS.items() if part in name), Case.refusals)
        yield Case(
            call, makers, axes if varies else None, precision == "autocast", refusals=refusals
        )
