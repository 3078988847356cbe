"""One batch of prompts, and a metric of its logits. Only the logits that the metric reads are worked out."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.utils._pytree import tree_leaves

from tlcrack.core.errors import TlcrackError
from tlcrack.core.tokens import Tokens
from tlcrack.engine.models.lens import Model
from tlcrack.engine.passes.network import check_context, device_of
from tlcrack.engine.passes.plans import padded
from tlcrack.engine.passes.tree import Tree
from tlcrack.metrics import Logits, Metric


class Batch:
    """Rows are padded on the left, and each ends with its answer, if it has one."""

    def __init__(
        self, model: Model, prompts: Sequence[Tokens], answers: Sequence[Tokens], rows: range, metric: Metric
    ) -> None:
        """`rows` are the indices of this batch's prompts and answers."""
        self.model = model
        self.metric = metric
        self.extras = set(inspect.signature(metric).parameters)
        self.rows = torch.tensor(rows)
        self.texts = [prompts[row] + answers[row] for row in rows]
        self.tokens = padded(self.texts).to(device_of(model))
        check_context(model, width := self.tokens.shape[1])
        self.generated = torch.tensor([[len(answers[row])] for row in rows])
        to_end = torch.arange(width, 0, -1)
        self.answer = (to_end <= self.generated).to(self.tokens.device)
        self.wanted = (to_end <= self.generated + 1).to(self.tokens.device)
        """The places whose logits the metric is known to read."""

    @property
    def needs_baseline(self) -> bool:
        return "baseline" in self.extras

    def spread(self, logits: Float[Tensor, "wanted vocab"]) -> Logits:
        """The wanted places' logits, with zeros at all others."""
        return logits.new_zeros(*self.tokens.shape, logits.shape[1]).index_put_((self.wanted,), logits)

    def run(self, baseline: Logits | None = None) -> Float[Tensor, " batch"]:
        """Each row's value, under the hooks that the model has now. They may see more than one pass."""
        while True:
            tree = Tree(self.model, self.tokens.numel())
            output, _ = tree.read(None, self.tokens, self.wanted, generated=self.generated, row=self.rows)
            if (value := self.score(self.spread(output.logits()), baseline)) is not None:
                return value

    def score(self, logits: Logits, baseline: Logits | None, is_whole: bool = False) -> Float[Tensor, " batch"] | None:
        """None if the metric read a logit that was not wanted, unless all are given. It is wanted from now on."""
        watched = logits.as_subclass(_Watched)
        watched.read = torch.zeros_like(self.wanted)
        extras = {"baseline": baseline, "rows": self.rows, "answer": self.answer}
        value = self.metric(watched, self.tokens, **{name: extras[name] for name in extras.keys() & self.extras})
        value = torch.as_tensor(value)
        if value.shape != self.rows.shape:
            raise TlcrackError(
                f"the metric gave {list(value.shape)}: it must give one number for each of {len(logits)} rows"
            )
        if is_whole:
            self.wanted |= watched.read
        elif (watched.read & ~self.wanted).any():
            self.wanted = torch.ones_like(self.wanted)
            return None
        return value.float().cpu().clone()


class _Watched(Tensor):
    """Logits that note which rows and positions are read from them."""

    read: Bool[Tensor, "batch pos"]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if function is Tensor.__getitem__ and isinstance(args[0], cls) and _is_by_place(args[1]):
                args[0].read[args[1][:2]] = True
            elif not isinstance(result, torch.Size | torch.device | torch.dtype | int):
                for logits in tree_leaves((args, kwargs)):
                    if isinstance(logits, cls):
                        logits.read[:] = True
        return result


def _is_by_place(index: Any) -> bool:
    """Whether an index begins with the row and then the position."""
    return isinstance(index, tuple) and all(
        isinstance(part, int | slice | range | list) or (isinstance(part, Tensor) and part.dtype == torch.long)
        for part in index[:2]
    )
