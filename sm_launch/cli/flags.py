"""The application, and the flags that several commands share."""

from typing import Annotated, Any

import typer

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def flag(help: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


NoWait = Annotated[bool, flag("Start the job and return.", None, "--no-wait")]
AsJson = Annotated[bool, flag("Print one JSON object; all else goes to standard error.", None, "--json")]
RunName = Annotated[str, typer.Argument(help="The run's name.")]


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"sm-launch {version('sm-launch')}")
        raise typer.Exit


@app.callback()
def sm_launch(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Take a PyTorch or Hugging Face training job from this machine to SageMaker or a Slurm cluster."""
