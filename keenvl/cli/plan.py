"""`keenvl plan`."""

from typing import Annotated

import typer
from rich.console import Console

from keenvl.cli.options import GpuMemory


def plan(
    model: Annotated[str, typer.Argument(help="A checkpoint's folder, or its name on the Hub.")],
    gpu_memory: GpuMemory = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="How many GPUs of --gpu-memory each. By default 1.")] = None,
) -> None:
    """Show what each precision needs and what would be offloaded. Downloads no weights."""
    if gpus is not None and gpu_memory is None:
        raise typer.BadParameter("it needs --gpu-memory, the size of each GPU.", param_hint="'--gpus'")
    from keenvl.cli.planning import plan_table

    Console(width=140).print(plan_table(model, gpu_memory, gpus or 1))
