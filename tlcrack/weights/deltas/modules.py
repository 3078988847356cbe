"""The two classes that transformers uses for a linear layer."""

from torch import Tensor, nn


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's Conv1D stores its weight as `(in, out)`."""
    return type(module).__name__ == "Conv1D"


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def only_multiplies(module: nn.Module) -> bool:
    """A subclass of a linear layer may do more."""
    return type(module) is nn.Linear or (is_transposed(module) and type(module).__bases__ == (nn.Module,))


def oriented(module: nn.Module, weight: Tensor) -> Tensor:
    """From a weight as the module stores it to `(out, in)`, and back."""
    return weight.T if is_transposed(module) else weight


def linear_weight(module: nn.Module) -> Tensor | None:
    """A linear layer's weight as `(out, in)`. None for any other module."""
    return oriented(module, module.weight) if is_linear(module) else None  # type: ignore[arg-type]
