"""Entry point: finds the command's module, runs it, and turns a user's mistake into a short message."""

import gc
import importlib
import os
import sys
from typing import TYPE_CHECKING, Annotated

from duetto.platform.errors import DuettoError, InputError

if TYPE_CHECKING:
    import typer

_STATUS_AFTER_SIGPIPE = 141


def build_app(first_word: str = "") -> "typer.Typer":
    """The command line. Only the command named is imported, to keep it quick; for help, all are."""
    import pkgutil

    import typer

    from duetto.cli import commands

    def print_version(wanted: bool) -> None:
        if wanted:
            from importlib.metadata import version

            print(version("duetto"))
            raise typer.Exit

    def root(
        version: Annotated[bool, typer.Option("--version", callback=print_version, help="Print the version.")] = False,
    ) -> None:
        """A learnt scheduler for clusters and boards that mix CPUs, GPUs and FPGAs."""

    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    app = typer.Typer(name="duetto", callback=root, no_args_is_help=True, pretty_exceptions_enable=False)
    for name in [first_word] if first_word in names else names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name, rich_help_panel=module.PANEL, no_args_is_help=True)
        else:
            settings = getattr(module, "CONTEXT_SETTINGS", None)
            app.command(name, rich_help_panel=module.PANEL, context_settings=settings)(module.command)
    return app


def main() -> None:
    """Run the command in `sys.argv`."""
    gc.set_threshold(20_000)  # imports make many objects and little garbage
    try:
        try:
            sys.exit(_run(sys.argv[1:]))
        finally:
            if sys.stdout:
                sys.stdout.flush()  # at exit, a failure could no longer be caught
    except BrokenPipeError:  # the reader has gone, as in `duetto list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(_STATUS_AFTER_SIGPIPE)
    except DuettoError as error:
        if str(error):  # empty when the help has been printed instead
            print(f"duetto: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # otherwise exiting takes a second once torch is loaded


def _run(words: list[str]) -> int | None:
    if words[:1] == ["status"]:  # loading Typer would double its time
        gc.disable()  # collecting garbage among the imported modules would add a sixth to its time
        from duetto.cli.status_report import quick

        gc.freeze()
        gc.enable()
        if quick(words[1:]):
            return 0

    import typer

    try:
        status: int | None = build_app(*words[:1])(prog_name="duetto", standalone_mode=False)
    except typer.TyperException as error:
        raise InputError(error.format_message()) from error
    except typer.Abort:
        return 130
    return status
