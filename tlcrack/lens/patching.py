"""Activations of source prompts, laid over the tokens of other prompts."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack import hooks
from tlcrack.core.errors import TlcrackError
from tlcrack.core.positions import Layout
from tlcrack.core.sites import Place
from tlcrack.core.tokens import aligned
from tlcrack.engine.passes.plans import padded
from tlcrack.hooks import Hook
from tlcrack.lens.interventions import hooked
from tlcrack.lens.scoring import Batch
from tlcrack.metrics import Logits


class Patcher:
    """Each of the target's tokens is patched from its counterpart in the source. One with none is left alone."""

    def __init__(self, target: Batch, source: Batch, names: set[str], baseline: Logits | None) -> None:
        """Runs the source, and keeps its activations at the hook points `names`."""
        self.first_row = int(target.rows[0])
        self.activations: dict[str, Tensor] = {}
        width = source.tokens.shape[1]
        if baseline is not None:
            baseline = torch.nn.functional.pad(baseline, (0, 0, width - baseline.shape[1], 0))
        with hooked(source.model, [(name, partial(self._keep, name)) for name in names]):
            self.value: Float[Tensor, " batch"] = source.run(baseline)
        columns = []
        for row, other, (answer,) in zip(target.texts, source.texts, target.generated.tolist()):
            end = len(other) - answer
            places = [*aligned(row[: len(row) - answer], other[:end]), *range(end, len(other))]
            columns.append([-1 if place < 0 else place + width - len(other) for place in places])
        self.columns = padded(columns, left=False).to(target.tokens.device)

    def edit(self, site: Place, factor: float) -> Hook:
        """The factor is the share of its own value that the site keeps."""
        return hooks.editing("patch", site, partial(self._patched, site, factor), {}, counts_places=True)

    def _keep(self, name: str, activation: Tensor, hook: Any) -> None:
        self.activations[name] = activation.detach().clone()

    def _patched(self, site: Place, factor: float, x: Tensor, layout: Layout) -> Tensor:
        assert layout.row is not None
        if site.hook_name not in self.activations:
            raise TlcrackError(f"{site.hook_name} does not fire in this model's passes")
        rows = layout.row[:, None] - self.first_row
        columns = self.columns[rows, layout.position.clamp(min=0)]
        values = hooks.values_at(site, self.activations[site.hook_name])[rows, columns].to(x)
        return torch.where(hooks.widened(columns >= 0, x), values.lerp(x, factor), x)
