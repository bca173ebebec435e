"""The `optical-flow pretrain` command."""

from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm

from optical_flow.commands.terminal import reported, say


def pretrain(
    out: Annotated[Path, typer.Argument(metavar="FILE", help="A new file for the weights.")],
    steps: Annotated[int, typer.Option(metavar="N", min=1, help="Steps of training.")] = 38_000,
    seed: Annotated[int, typer.Option(min=0, help="Decides the clips and the first weights.")] = 0,
) -> None:
    """Train weights on generated clips, as the shipped ones were. It takes about 45 minutes."""
    with reported(out, lambda error: ""):
        if out.exists():
            raise FileExistsError(f"{out} already exists. Choose another name.")
        out.parent.mkdir(parents=True, exist_ok=True)

        from optical_flow.io.checkpoint import write_checkpoint
        from optical_flow.learner.estimator.cascade import Cascade
        from optical_flow.learner.pretraining import train

        cascade = Cascade(seed)
        with tqdm(train(cascade, steps, seed), total=steps, unit="step", leave=False) as progress:
            for error in progress:
                progress.set_postfix_str(f"error {error:5.2f} px", refresh=False)
        write_checkpoint(out, cascade.state_dict(), {"steps": steps, "seed": seed})
    say(f"Wrote the weights to {out}.")
