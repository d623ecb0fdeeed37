import pytest
import torch

from library.checks import LAYOUTS, REFERENCES, SPECIAL_VALUES, check
from opbridge import ops
from support import allocated_bytes


def test_shapes(randn):
    for shape in [
        (1, 1, 2),
        (3, 5, 6),
        (2, 9, 37, 64),
        (2, 3, 4, 5, 34),
        (1, 2, 3, 1100),
        (0, 2, 3, 4),
        (2, 0, 4),
        (2, 3, 0),
    ]:
        check("rope", randn(*shape), randn(*shape[-2:]), randn(*shape[-2:]), gradients=1)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(layout, randn):
    for width in [32, 1100]:
        x, cos, sin = randn(2, 5, 7, width), randn(7, width), randn(7, width)
        check("rope", x, cos, sin, gradients=1, layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_angles_for_each_sequence(layout, randn):
    for x, cos, sin in [
        ([3], [3], [3]),
        ([3], [1], [1]),
        ([3], [], [3]),
        ([2, 3], [2, 3], [3]),
        ([0], [0], [0]),
    ]:
        angles = randn(*cos, 70, 32), randn(*sin, 70, 32)
        check("rope", randn(*x, 3, 70, 32), *angles, gradients=1, layout=layout)


def test_angles_for_another_batch_are_refused():
    with pytest.raises(RuntimeError, match=r"rope: 'cos' has shape \[3, 5, 4\]"):
        ops.rope(torch.ones(2, 3, 5, 4), torch.ones(3, 5, 4), torch.ones(3, 5, 4))


def test_heads_split_from_a_projection(randn):
    x = randn(2, 19, 3, 5, 32)[:, :, 1].transpose(1, 2)
    check("rope", x, randn(19, 32), randn(19, 32), gradients=1)


def test_a_transposed_view_is_not_copied():
    x = torch.randn(2, 19, 5, 32).transpose(1, 2)
    cos, sin = torch.randn(2, 19, 32)
    assert allocated_bytes(lambda: ops.rope(x, cos, sin)) == x.nbytes


def test_nan_and_infinity(randn):
    x, cos, sin = randn(2, 5, 16), randn(5, 16), randn(5, 16)
    for row, value in enumerate(SPECIAL_VALUES):
        x[0, row, 1] = x[1, row, 10] = cos[row, 1] = sin[row, 2] = value
    check("rope", x, cos, sin, gradients=1)


def test_an_odd_width_is_refused():
    with pytest.raises(RuntimeError, match=r"rope: 'x' has shape \[1, 2, 5\]"):
        ops.rope(torch.ones(1, 2, 5), torch.ones(2, 5), torch.ones(2, 5))


def test_the_formula_gives_the_angles_their_gradients():
    x, cos, sin = (
        torch.randn(shape, requires_grad=True) for shape in [(3, 1, 2, 4), (2, 4), (2, 4)]
    )
    ours, theirs = (
        torch.autograd.grad(rope(x, cos, sin).square().sum(), (x, cos, sin))
        for rope in (ops.rope, REFERENCES["rope"])
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("layout", ["compact", "reversed_axes"])
def test_a_partial_rotation(layout, randn):
    for rotated, unrotated in [(32, 32), (6, 3), (16, 5), (0, 4)]:
        x, angles = randn(2, 5, 3, rotated + unrotated), randn(2, 2, 3, rotated)
        check("rope", x, *angles, unrotated, gradients=1, layout=LAYOUTS[layout])


def test_narrow_angles_need_to_be_asked_for(device):
    x, angles = torch.ones(1, 3, 8, device=device), torch.ones(3, 4, device=device)
    with pytest.raises(RuntimeError, match=r"rope: .*'(x|cos)'"):
        ops.rope(x, angles, angles)
    with pytest.raises(RuntimeError, match="'unrotated' is -4"):
        ops.rope(angles[None], x[0], x[0], unrotated=-4)
