import pytest
import torch

from msd_compile.models.optimizers import Muon

SHAPES = [(6, 4, 3, 3), (8, 2, 1, 1), (6, 4, 3, 3), (6, 36, 1, 1), (8, 2, 1, 1)]


def after_three_steps(kernels, gradients):
    kernels = [kernel.clone(memory_format=torch.channels_last) for kernel in kernels]
    optimizer = Muon(kernels, weight_decay=0.1)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.05)
    for step in range(3):
        for kernel, by_step in zip(kernels, gradients, strict=True):
            kernel.grad = by_step[step]
        optimizer.step()
    return kernels


@pytest.mark.parametrize("seed", range(3))
def test_kernels_of_one_shape_move_as_each_would_alone(seed):
    torch.manual_seed(seed)
    kernels = [torch.randn(shape) for shape in SHAPES]
    gradients = [10.0**number * torch.randn(3, *shape) for number, shape in enumerate(SHAPES)]
    alone = [after_three_steps([kernel], [by_step])[0] for kernel, by_step in zip(kernels, gradients, strict=True)]
    torch.testing.assert_close(after_three_steps(kernels, gradients), alone)


@pytest.mark.parametrize("shape", SHAPES[:2])
def test_a_step_goes_against_the_gradient_and_about_equally_far_in_each_direction(shape):
    torch.manual_seed(0)
    gradient = torch.randn(shape)
    (kernel,) = after_three_steps([torch.zeros(shape)], [gradient.expand(3, *shape)])
    left, _, right = torch.linalg.svd(gradient.flatten(1), full_matrices=False)
    lengths = (left.T @ -kernel.flatten(1) @ right.T).diagonal()
    nominal = 3 * 0.05 * 0.2 * max(gradient.flatten(1).shape) ** 0.5
    assert ((lengths / nominal - 1).abs() < 0.35).all()
