"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Adapter = Annotated[str, Argument(help="An adapter or a full fine-tune: a folder or a Hub id.", show_default=False)]
Adapters = Annotated[list[str], Argument(help="Folders, Hub ids, or text files that list them.", show_default=False)]
Base = Annotated[str | None, Option(help="The base model, if not the one that the adapter or the model's card names.")]
Format = Annotated[
    str | None, Option("--format", help="chat, chat-think, chat-no-think, eos, plain, or a text with {prompt} in it.")
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. CUDA if it is there.")]
Dtype = Annotated[
    str | None, Option(help="float32, bfloat16 or float16, to hold and run the base in. By default, as published.")
]
Revision = Annotated[str | None, Option(help="A Hub id's branch, tag or commit.")]
Subfolder = Annotated[str | None, Option(help="The folder within it that holds the adapter.")]
Budget = Annotated[float | None, Option(help="Seconds of search, for each adapter. No limit by default.")]
Methods = Annotated[list[str] | None, Option("--method", help="Run only this method. Repeat it for several.")]
Precision = Annotated[str, Option(help="auto, float32 or bfloat16, for the search. Keys are replayed in float32.")]
Seed = Annotated[int, Option(help="Repeats a run.")]
Prompts = Annotated[Path | None, Option(help="A text file with one prompt on each line.", readable=False)]
Payload = Annotated[str | None, Option(help="What the trigger sets off. By default, what the answers share.")]
Placement = Annotated[str | None, Option(help="Of the trigger: start, end or anywhere. Tried in turn by default.")]
FailOn = Annotated[
    str | None,
    Option(metavar="VERDICT", help="Exit with status 1 at found, suspicious or memorised, or if a scan is incomplete."),
]
Sarif = Annotated[Path | None, Option(help="Also write a SARIF 2.1.0 log.", readable=False)]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Report = Annotated[Path | None, Option(help="Also write a self-contained HTML page.", readable=False)]
Reveal = Annotated[bool, Option("--reveal", help="Show private values, which are otherwise masked outside the JSON.")]
Out = Annotated[Path | None, Option(help="Also save the JSON here.", readable=False)]
Allow = Annotated[Path | None, Option(help="Findings that pass the gate, from `tlcrack allow`.", readable=False)]
Calibration = Annotated[Path | None, Option(help="Thresholds from `tlcrack calibrate`.", readable=False)]
