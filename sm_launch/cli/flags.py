"""The application, and the flags that several commands share."""

from typing import Annotated

import typer

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def flag(help: str, metavar: str | None = None, *names: str) -> object:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def switch(help: str, *names: str) -> object:
    """A flag without a value. Naming it keeps typer from adding a ``--no-`` form."""
    return flag(help, None, *names)


NoWait = Annotated[bool, switch("Start the job and return.", "--no-wait")]
AsJson = Annotated[bool, switch("Print one JSON object; all else goes to standard error.", "--json")]
Yes = Annotated[bool, switch("Do not ask before a paid job that has no budget.", "--yes", "-y")]
RunName = Annotated[str, typer.Argument(help="The run's name.")]
ModelName = Annotated[str, typer.Argument(metavar="RUN", help="A run, a sweep, a model's folder, or a model.tar.gz.")]


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"sm-launch {version('sm-launch')}")
        raise typer.Exit


_VERSION = typer.Option("--version", help="Show the version and exit.", callback=_show_version, is_eager=True)


@app.callback()
def sm_launch(version: Annotated[bool, _VERSION] = False) -> None:
    """Take a PyTorch or Hugging Face training job from this machine to SageMaker or a Slurm cluster."""
