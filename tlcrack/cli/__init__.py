"""The command line. It parses and prints; each command imports what it needs, so that `--help` is quick."""

import typer

from tlcrack.cli import audit, lab
from tlcrack.cli.terminal import guarded

app = typer.Typer(
    help="What is hidden in this fine-tune? Read secrets out of LoRA adapters.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    audit.demo,
    audit.crack,
    audit.leaks,
    audit.triage,
    audit.scan,
    audit.report,
    audit.allow,
    lab.inspect,
    lab.outliers,
    lab.sweep,
    lab.explain,
    lab.clean,
    lab.plant,
    lab.bench,
    audit.calibrate,
):
    app.command()(command)


def main() -> None:
    with guarded():
        app()
