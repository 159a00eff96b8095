"""The arguments and flags that commands share. Settings checks their values."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from max_evol.compiler.targets import AUTO, in_words, targets

SCRIPT_ARGS = "max_evol.script_args"


class SourceCommand(TyperCommand):
    """A command whose own arguments may be followed by `--` and those of the user's script."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        needed = [each.name or "" for each in self.params if each.required]
        ctx.meta[SCRIPT_ARGS] = []
        for at in (at for at, word in enumerate(args) if word == "--"):
            given = self.make_parser(ctx).parse_args(args[:at])[0]
            # An earlier `--` only ends the flags, as it does for any program.
            if all(isinstance(given.get(name), str | tuple) and given[name] for name in needed):
                args, ctx.meta[SCRIPT_ARGS] = args[:at], args[at + 1 :]
                break
        return super().parse_args(ctx, args)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS]"]


def option(flag: str, metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False, **more)


SourceArgument = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="A case file, or FILE.py:FUNCTION with --input."),
]
SourcesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="SOURCE...",
        help="Case files, scripts, notebooks, a folder of them, or FILE.py:FUNCTION with --input.",
    ),
]
CandidateArgument = Annotated[
    Path,
    typer.Argument(metavar="CANDIDATE", help="A Pallas module with `forward` or the launcher."),
]
InputsOption = Annotated[
    list[str] | None,
    option("--input", "SPEC", "A function's argument: 'bf16[8,4096]', 1e-5 or 'z=f32[8]'."),
]
BenchInputsOption = Annotated[
    list[str] | None, option("--bench-input", "SPEC", "The same, at each size to tune for.")
]
SkipImportsOption = Annotated[
    list[str] | None,
    option("--skip-import", "MODULE", "A missing module that the kernel does not need."),
]
FromRunOption = Annotated[
    str | None,
    option("--from-run", "COMMAND", "Port each launcher of a folder that this command calls."),
]
TargetOption = Annotated[
    str | None,
    option("--target", "T", f"{in_words([f'{AUTO} (default)', *targets()])}. gpu,tpu gives both."),
]
EffortOption = Annotated[
    str | None,
    option("--effort", "E", "none stops at the first passing port; quick (default) or full tune."),
]
BudgetOption = Annotated[str | None, option("--budget", "TIME", "Time for the search: 90s, 5m.")]
OutOption = Annotated[
    Path | None, option("--out", "DIR", "Where the port goes (default: ports/NAME).")
]
SeedOption = Annotated[
    str | None, option("--seed", "N", "Replay the random inputs of an earlier run.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Overwrite files that you have edited.")]
NarrowOption = Annotated[
    bool,
    typer.Option("--narrow", help="Skip other types and flags, and JAX's transformations."),
]
ModelOption = Annotated[
    str | None,
    option("--model", "PROVIDER:NAME", "A model for the agents; fallbacks follow after commas."),
]
TranslatorOption = Annotated[
    str | None,
    option("--translator", "T", "compiler, model, or auto (default): a model where it refuses."),
]
TokenBudgetOption = Annotated[
    str | None, option("--token-budget", "N", "The most tokens to spend.")
]
CostBudgetOption = Annotated[str | None, option("--cost-budget", "X", "The most money to spend.")]
RecordOption = Annotated[
    Path | None, option("--record", "FILE", "Copy prompts and replies, for --model replay:FILE.")
]

ChipOption = Annotated[
    str | None,
    option("--chip", "CHIP", "h100, a100, l4 or b200. TPUs: v5e (default), v6e, v5p, v4 or tpu7x."),
]
ExecutorOption = Annotated[
    str | None,
    option(
        "--executor", "E", "local (default), ssh://HOST, ray[://ADDRESS], colab:T4 or sky:H100."
    ),
]
SourceExecutorOption = Annotated[
    str | None, option("--source-executor", "E", "Where the source is captured, if not there too.")
]

# The flags that several commands share, by their keywords in the API.
_SOURCE = {
    "inputs": InputsOption,
    "bench_inputs": BenchInputsOption,
    "skip_imports": SkipImportsOption,
    "target": TargetOption,
    "seed": SeedOption,
}
SEARCH = {"effort": EffortOption, "budget": BudgetOption, "out": OutOption, "force": ForceOption}
MODEL = {
    "model": ModelOption,
    "token_budget": TokenBudgetOption,
    "cost_budget": CostBudgetOption,
    "record": RecordOption,
}
RUN = {
    "as_json": JsonOption,
    "chip": ChipOption,
    "executor": ExecutorOption,
    "source_executor": SourceExecutorOption,
}


def with_shared(*groups: dict[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a `SourceCommand` the flags for a source and those of some groups, as its `**flags`."""

    def parameter(name: str, kind: Any) -> inspect.Parameter:
        default = False if kind in (ForceOption, JsonOption) else None
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind
        )

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def command(ctx: typer.Context, **given: Any) -> None:
            lists = {name: given[name] or () for name in ("inputs", "bench_inputs", "skip_imports")}
            function(**given | lists, script_args=ctx.meta[SCRIPT_ARGS])

        *own, _ = inspect.signature(function).parameters.values()
        shared = (parameter(*item) for group in (_SOURCE, *groups) for item in group.items())
        listed = [*shared, *(each.replace(kind=each.KEYWORD_ONLY) for each in own)]
        vars(command)["__signature__"] = inspect.Signature(
            [parameter("ctx", typer.Context), *listed]
        )
        return command

    return decorate
