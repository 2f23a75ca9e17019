"""The `specframe` command. Each subcommand imports torch only when it runs."""

import errno
import io
import os
import sys

import typer

from specframe.cli.bench import bench
from specframe.cli.check import check
from specframe.cli.generate import generate
from specframe.cli.modes import modes
from specframe.cli.new import new
from specframe.cli.serve import serve
from specframe.cli.train import train
from specframe.errors import SpecframeError
from specframe.logs import log_to_stderr

app = typer.Typer(
    help="Speculative decoding: the same text, faster.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, serve, bench, train, modes, new, check):
    app.command()(command)


def main() -> None:
    log_to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="specframe")
    except SpecframeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f"error: cannot write the output: {error.strerror}", file=sys.stderr)
        # Or Python would try once more to flush it, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(2)
