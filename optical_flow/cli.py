"""The `optical-flow` command."""

import typer

from optical_flow.evaluation.command import evaluate
from optical_flow.paper import commands
from optical_flow.pretraining.command import pretrain
from optical_flow.recording.command import run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Optical flow, learned online from the video itself."""


app.command()(run)
app.command()(evaluate)
app.command()(pretrain)
app.command()(commands.paper)
app.command()(commands.sweep)
