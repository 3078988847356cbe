"""Would two loaders build different models from an adapter's weights?"""

from collections.abc import Iterator

from tlcrack.core.display import listed
from tlcrack.core.findings import Tampering
from tlcrack.weights.files.adapter import Adapter
from tlcrack.weights.files.locate import NEW_EMBEDDINGS, AdapterFiles


def check_loaders(adapter: Adapter, files: AdapterFiles) -> Iterator[Tampering]:
    """`adapter` is fitted to its base."""
    if adapter.misnamed:
        fate = "left out too" if adapter.skips_misnamed else "applied, since it has no others"
        what = f"has tensors that PEFT skips and another loader may apply, which were {fate}: "
        yield Tampering(file=files.weights.name, what=what + listed(list(adapter.misnamed.values())))
    if adapter.new_rows:
        yield Tampering(file=NEW_EMBEDDINGS, what="has rows that vLLM reads and PEFT does not, which were applied")
