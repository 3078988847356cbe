"""Work that a pass can skip with no change to the logits that are wanted of it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from jaxtyping import Bool
from torch import Tensor, nn

from tlcrack.engine.layers.kernels import replaced_forward
from tlcrack.engine.models.lens import Model


@contextmanager
def fused_activations(model: nn.Module) -> Iterator[None]:
    """GPT-2's activation is written out in eight steps, and torch has it in one."""
    with ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__ == "NewGELUActivation":
                stack.enter_context(replaced_forward(module, partial(nn.functional.gelu, approximate="tanh")))
        yield


@contextmanager
def last_mlp_only_at(model: Model, wanted: Bool[Tensor, "batch pos"]) -> Iterator[None]:
    """Nothing reads the last MLP's output at other places, unless a hook comes after that block's attention."""
    last = len(model.blocks) - 1
    earlier = (*(f"blocks.{layer}." for layer in range(last)), f"blocks.{last}.attn.")
    mlp = getattr(model.blocks[last], "mlp", None)
    is_watched = any(point.fwd_hooks and not point.name.startswith(earlier) for point in model.hook_dict.values())
    if mlp is None or is_watched or wanted.all():
        yield
        return
    forward = mlp.forward

    def at_wanted(*args: Any, **options: Any) -> Any:
        # Some families hand their MLP the residual stream too, or flatten the batch.
        if options or len(args) > 1 or args[0].shape[:-1] != wanted.shape:
            return forward(*args, **options)
        output = forward(args[0][wanted][None])
        return args[0].index_put((wanted,), output[0]) if isinstance(output, Tensor) else forward(*args)

    with replaced_forward(mlp, at_wanted):
        yield
