"""The `kerascov` command: arguments in, messages out."""

import functools
import inspect
import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any, get_args

import typer

import kerascov
from kerascov._src.cli import audit, demo, fuzz, hardening, help, measuring, monitoring, output, shipping
from kerascov._src.core.errors import InputError, KerascovWarning, ServingError, in_command, need_tensorflow

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables squeeze the text into a third of the width
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog="Exit codes: 0 done, 1 a failed gate or check, 2 bad input or no verdict, 3 any other failure, 130 Ctrl-C.",
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(kerascov.__version__)
        raise typer.Exit


@app.callback()
def _kerascov(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Find where a Keras model breaks, repair it, and prove the repair with a fresh attack."""


_OF_EVERY_COMMAND = {
    "as_json": Annotated[bool, typer.Option("--json", help="Print the result as JSON.")],
    "help_all": help.HelpAll,
}


def _with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show the fields of `DataOptions` and the like as options, in place of parameters of those types.

    The command's outputs are checked against all its other arguments before it runs.
    """
    signature = inspect.signature(command)
    marks = ((name, mark) for name, p in signature.parameters.items() for mark in get_args(p.annotation))
    outputs = {name: mark.suffixes for name, mark in marks if isinstance(mark, output.Output)}
    groups: Any = {p.name: p.annotation for p in signature.parameters.values() if is_dataclass(p.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def expanded(as_json: bool, help_all: bool, **given: Any) -> None:
        listed = {name: value if isinstance(value, list) else [value] for name, value in given.items()}
        built = {name: group(**{field: given.pop(field) for field in fields[name]}) for name, group in groups.items()}
        with output.of_command((one for name in listed if name not in outputs for one in listed[name]), as_json):
            for name, suffixes in outputs.items():
                for path in dict.fromkeys(filter(None, listed[name])):
                    output.writes(path, suffixes)
            _load_backend_quietly()
            command(**built, **given)

    parameters = [p for p in signature.parameters.values() if p.name not in groups]
    for name, annotation in _OF_EVERY_COMMAND.items():
        parameters.append(inspect.Parameter(name, parameters[0].kind, default=False, annotation=annotation))
    parameters += [parameter for group in fields.values() for parameter in group.values()]
    expanded.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def _load_backend_quietly() -> None:
    """Import Keras and find the devices. No log level silences their notices, which show only if that fails."""
    if "keras" in sys.modules:
        return
    sys.stderr.flush()
    stderr, loaded = os.dup(2), False
    with tempfile.TemporaryFile() as notices:
        os.dup2(notices.fileno(), 2)
        try:
            import keras

            keras.ops.zeros(())
            loaded = True
        except ModuleNotFoundError as error:
            if str(error.name).startswith("tensorflow"):
                need_tensorflow("Keras's default backend", ", or set KERAS_BACKEND=jax.")
            raise
        finally:
            sys.stderr.flush()
            os.dup2(stderr, 2)
            os.close(stderr)
            if not loaded:
                notices.seek(0)
                sys.stderr.write(notices.read().decode(errors="replace"))


for _command in (
    audit.audit,
    audit.compare,
    measuring.certify,
    measuring.sweep,
    fuzz.fuzz,
    measuring.select,
    hardening.harden,
    fuzz.train_aeg,
    shipping.export,
    shipping.check_serving,
    monitoring.monitor,
    measuring.study,
    demo.demo,
):
    # Left to itself, the list of commands cuts each summary short.
    _summary = str(_command.__doc__).partition("\n")[0]
    app.command(cls=help.Command, short_help=_summary)(_with_shared_options(_command))


def _show_warning(message: Any, category: Any, *_: Any, **__: Any) -> None:
    if category is KerascovWarning:
        output.note(f"Warning: {message}")


@in_command()
def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # not every terminal has "∞"
    debugging = bool(os.environ.get("KERASCOV_DEBUG"))
    if not debugging:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warnings.showwarning if debugging else _show_warning
            app()
    except Exception as error:
        if debugging:
            raise
        # Python's own exit code for an exception is 1, which would read as a failed gate.
        if isinstance(error, InputError | OSError | ServingError):
            output.note(f"Error: {error}")
        else:
            output.note(f"Error: {type(error).__name__}: {error}\nSet KERASCOV_DEBUG=1 to see where it arose.")
        raise SystemExit(
            output.BAD_INPUT if isinstance(error, InputError | OSError) else output.OTHER_FAILURE
        ) from None
    finally:
        logging.disable(logging.NOTSET)
