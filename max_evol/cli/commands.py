"""The commands. Each imports what it needs when it runs, which keeps `--help` instant."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from max_evol.cli import options

app = typer.Typer(
    help="Ports Triton kernels to JAX Pallas, checks them against the original, and tunes them.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        import importlib.metadata

        print(f"max-evol {importlib.metadata.version('max-evol')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None: ...


def _run(command: str, *arguments: object, as_json: bool, **flags: Any) -> None:
    from max_evol.cli import terminal

    sources = [str(argument) for argument in arguments]
    if (from_run := flags.pop("from_run", None)) is not None:
        from max_evol.cli import library

        raise typer.Exit(library.run(sources, from_run, as_json, flags))
    if command == "port" and (len(sources) > 1 or os.path.isdir(os.path.expanduser(sources[0]))):
        from max_evol.cli import batch

        raise typer.Exit(batch.run(sources, as_json, flags))
    raise typer.Exit(terminal.run(command, as_json, arguments, flags))


@app.command(cls=options.SourceCommand)
@options.with_shared(options.SEARCH, options.MODEL, options.RUN)
def port(
    sources: options.SourcesArgument,
    from_run: options.FromRunOption = None,
    narrow: options.NarrowOption = False,
    translator: options.TranslatorOption = None,
    **flags: Any,
) -> None:
    """Port a Triton kernel and its launcher to Pallas."""
    _run("port", *sources, from_run=from_run, narrow=narrow or None, translator=translator, **flags)


@app.command(cls=options.SourceCommand)
@options.with_shared(options.RUN)
def verify(
    source: options.SourceArgument, candidate: options.CandidateArgument, **flags: Any
) -> None:
    """Check a Pallas module against its Triton source."""
    _run("verify", source, candidate, **flags)


@app.command(cls=options.SourceCommand)
@options.with_shared(options.SEARCH, options.MODEL, options.RUN)
def optimize(
    source: options.SourceArgument, candidate: options.CandidateArgument, **flags: Any
) -> None:
    """Check an existing Pallas port, then search for a faster one."""
    _run("optimize", source, candidate, **flags)


@app.command(cls=options.SourceCommand)
@options.with_shared(options.MODEL, options.RUN)
def edit(
    source: options.SourceArgument,
    port: Annotated[Path, typer.Argument(metavar="PORT", help="The Pallas module to change.")],
    instruction: Annotated[str, typer.Argument(metavar="INSTRUCTION", help="What to change.")],
    reference: Annotated[
        Path | None,
        options.option("--reference", "FILE", "A case file, if the edit changes the function."),
    ] = None,
    **flags: Any,
) -> None:
    """Have a model change a port, and keep the change if it passes."""
    _run("edit", source, port, instruction, reference=reference, **flags)


@app.command()
def undo(
    port: Annotated[Path, typer.Argument(metavar="PORT", help="A module that was edited.")],
) -> None:
    """Take back the last edit of a port."""
    from max_evol.cli import terminal

    raise typer.Exit(terminal.undo(port))


@app.command(cls=options.SourceCommand)
@options.with_shared()
def explain(
    source: options.SourceArgument,
    passes: Annotated[
        bool, typer.Option("--passes", help="Also print the IR after every pass.")
    ] = False,
    source_executor: Annotated[
        str | None, options.option("--source-executor", "E", "Where the source is captured.")
    ] = None,
    **flags: Any,
) -> None:
    """Print a kernel's IR, and how each access is lowered."""
    from max_evol.cli import terminal

    code = terminal.explain(source, passes=passes, source_executor=source_executor, **flags)
    raise typer.Exit(code)


@app.command()
def resume(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="Default: the latest unfinished run.")
    ] = None,
    force: options.ForceOption = False,
    model: options.ModelOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Finish a run that was interrupted."""
    _run("resume", run, as_json=as_json, force=force, model=model)


@app.command()
def runs(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="List this run's candidates instead.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The most rows to show.")] = 50,
    as_json: options.JsonOption = False,
) -> None:
    """List past runs, or the candidates of one."""
    from max_evol.cli import history

    raise typer.Exit(history.show(run, limit, as_json))


@app.command()
def graph() -> None:
    """Print the state machine as a Mermaid diagram."""
    from max_evol.graph.machine import mermaid

    print(mermaid())


@app.command()
def doctor(executor: options.ExecutorOption = None, as_json: options.JsonOption = False) -> None:
    """Check the libraries, hardware, providers and sandbox."""
    from max_evol.cli.doctor import show

    raise typer.Exit(show(as_json, executor))


@app.command()
def chat(
    conversation: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="With --resume: any part of its id.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", "-r", help="Carry on with the latest conversation, or ID.")
    ] = False,
    model: options.ModelOption = None,
) -> None:
    """Port and tune kernels in a conversation."""
    from max_evol.cli.chat import loop

    raise typer.Exit(loop.main(conversation, resume, model))


@app.command()
def mcp() -> None:
    """Serve max_evol to a coding agent, over stdio.

    It offers port, verify, optimize, edit, explain, the docs index and kernel_db.
    """
    from max_evol.cli.mcp import server

    server.build().run("stdio")
