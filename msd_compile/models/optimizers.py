"""The optimizers that a recipe can name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from msd_compile.models.blocks import ConvBN
from msd_compile.models.recipe import Recipe

MOST_GRADIENT = 10.0


def make_optimizers(model: nn.Module, recipe: Recipe) -> list[Optimizer]:
    """Optimizers that together cover `model`. Only the kernels ahead of a batch norm decay."""
    kernels = [module.conv.weight for module in model.modules() if isinstance(module, ConvBN)]
    others = [p for p in model.parameters() if not any(p is kernel for kernel in kernels)]
    groups = [{"params": kernels, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0}]
    if recipe.optimizer == "sgd":
        return [SGD(groups, recipe.learning_rate, momentum=0.9, fused=True)]
    if recipe.optimizer == "adamw":
        return [_adamw(groups, kernels[0].device)]
    return muon_and_adamw(kernels, others, recipe.weight_decay)


def muon_and_adamw(kernels: Sequence[Tensor], others: Sequence[Tensor], weight_decay: float) -> list[Optimizer]:
    return [Muon(kernels, weight_decay), _adamw([{"params": others, "weight_decay": 0}], others[0].device)]


def descend(loss: Tensor, optimizers: Sequence[Optimizer], learning_rate: Tensor) -> Tensor:
    """One step of each optimizer. Gives the gradient's norm before it was clipped."""
    loss.backward()
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    norm = nn.utils.clip_grad_norm_(parameters, MOST_GRADIENT)
    for group in groups:
        group["lr"] = learning_rate
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    return norm


def _adamw(groups: list[dict[str, Any]], device: torch.device) -> AdamW:
    return AdamW(groups, fused=True, capturable=device.type == "cuda")


class Muon(Optimizer):
    """Momentum, orthogonalised before each step (Jordan et al., 2024). PyTorch's own takes no conv kernels."""

    def __init__(self, kernels: Sequence[Tensor], weight_decay: float) -> None:
        super().__init__(kernels, {"lr": 0.0, "weight_decay": weight_decay, "momentum": 0.9})
        self._by_shape: dict[torch.Size, list[Tensor]] = {}
        for kernel in kernels:
            self._by_shape.setdefault(kernel.shape, []).append(kernel)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        torch._foreach_mul_(group["params"], 1 - group["lr"] * group["weight_decay"])
        for shape, kernels in self._by_shape.items():
            directions = _orthogonalise(self._look_ahead(kernels, group["momentum"]))
            # Sized like a typical AdamW step, so that the two share a learning rate.
            length = group["lr"] * (0.2 * max(directions.shape[1:]) ** 0.5)
            torch._foreach_sub_(kernels, (directions * length).reshape(-1, *shape).unbind(0))

    def _look_ahead(self, kernels: Sequence[Tensor], momentum: float) -> Tensor:
        """Nesterov's momentum for kernels of one shape, as [kernels, outputs, inputs]."""
        gradients = torch.stack([kernel.grad for kernel in kernels]).flatten(2)  # type: ignore[misc]
        for kernel, gradient in zip(kernels, gradients, strict=True):
            if not self.state[kernel]:
                self.state[kernel]["average"] = gradient.clone()
        averages = [self.state[kernel]["average"] for kernel in kernels]
        torch._foreach_lerp_(averages, gradients.unbind(0), 1 - momentum)
        return gradients.lerp(torch.stack(averages), momentum)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value of each matrix toward 1 by Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = (matrices.mT if tall else matrices) / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(4):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.mT if tall else x
