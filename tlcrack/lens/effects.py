"""What `measure` gives."""

from dataclasses import dataclass

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tlcrack.core.display import SHOWN_ROWS, Tabular
from tlcrack.core.errors import TlcrackError
from tlcrack.core.sites import Site
from tlcrack.lens.interventions import Intervention


@dataclass(frozen=True, repr=False, eq=False)
class Effects(Tabular):
    """A metric under each intervention. With `by_position`, each site has a row for each position."""

    sites: tuple[Intervention, ...]
    factors: tuple[float, ...]
    by_prompt: Float[Tensor, "site factor prompt"]
    unedited: Float[Tensor, " prompt"]
    on_source: Float[Tensor, " prompt"] | None
    """The unedited model's values on the source prompts, if there are any."""
    metric: str
    is_scaled: bool
    """Whether the sites were multiplied by the factors, and not patched or edited in the caller's own way."""
    is_estimate: bool
    positions: tuple[int, ...] = ()
    """With `by_position`, each row's."""
    words: tuple[str, ...] = ()
    """The first prompt's token at each of those positions, for a view's labels."""

    @property
    def values(self) -> Float[Tensor, "site factor"]:
        """The mean over prompts."""
        return self.by_prompt.mean(-1)

    @property
    def baseline(self) -> float:
        """The unedited model's mean."""
        return float(self.unedited.mean())

    @property
    def errors(self) -> Float[Tensor, "site factor"]:
        """The standard error of each effect, over prompts. NaN for one prompt."""
        return standard_error(self.by_prompt - self.unedited)

    @property
    def recovery(self) -> Float[Tensor, "site factor"]:
        """The effect as a share of the gap to the source prompts: 0 is the unedited value, and 1 is the source's."""
        return (self.values - self.baseline) / self._gaps.mean()

    @property
    def recovery_errors(self) -> Float[Tensor, "site factor"]:
        """The standard error of that ratio of means."""
        residuals = self.by_prompt - self.unedited - self.recovery[..., None] * self._gaps
        return standard_error(residuals) / self._gaps.mean().abs()

    @property
    def table(self) -> pd.DataFrame:
        """`effect` is the value less the baseline, and `error` its standard error."""
        sites = pd.DataFrame(
            {"site": str(site), "layer": getattr(site, "layer", None)}
            | {"channel": site.channel if isinstance(site, Site) else None}
            | ({"position": self.positions[index]} if self.positions else {})
            | {"factor": factor}
            for index, site in enumerate(self.sites)
            for factor in self.factors
        )
        figures = {"value": self.values, "effect": self.values - self.baseline, "error": self.errors}
        if self.on_source is not None:
            figures |= {"recovery": self.recovery, "recovery_error": self.recovery_errors}
        return sites.assign(**{name: values.flatten().tolist() for name, values in figures.items()})

    @property
    def shown(self) -> pd.DataFrame:
        table = self.table.drop(columns=["layer", "channel"]).dropna(axis="columns", how="all")
        return (
            table.sort_values("effect", key=abs, ascending=False).head(SHOWN_ROWS) if len(table) > SHOWN_ROWS else table
        )

    @property
    def summary(self) -> str:
        source = "" if self.on_source is None else f", and on the source {float(self.on_source.mean()):.4g}"
        estimate = " The effects are estimated from the gradient." * self.is_estimate
        return f"Unedited, the mean {self.metric} is {self.baseline:.4g}{source}.{estimate}"

    @property
    def caption(self) -> str:
        count = self.values.numel()
        return self.summary + f" The largest of {count} effects:" * (count > SHOWN_ROWS)

    @property
    def _gaps(self) -> Float[Tensor, " prompt"]:
        if self.on_source is None:
            raise TlcrackError("recovery is measured towards other prompts: give measure a source")
        gaps = self.on_source - self.unedited
        return gaps if gaps.mean() else gaps * torch.nan


def standard_error(values: Float[Tensor, "*batch prompt"]) -> Float[Tensor, "*batch"]:
    count = values.shape[-1]
    return values.std(-1) / count**0.5 if count > 1 else torch.full(values.shape[:-1], torch.nan)
