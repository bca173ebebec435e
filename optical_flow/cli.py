"""The `optical-flow` command."""

import typer

from optical_flow.commands.evaluate import evaluate
from optical_flow.commands.paper import paper, sweep
from optical_flow.commands.pretrain import pretrain
from optical_flow.commands.run import run

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Optical flow, learned online from the video itself."""


app.command()(run)
app.command()(evaluate)
app.command()(pretrain)
app.command()(paper)
app.command()(sweep)
