"""Writes a traced function as the statements of a `Function`."""

import ast
from collections.abc import Iterable
from typing import Any

from max_evol.tools.compiler.launcher import algebra, arguments, checks, cleanup, tensors
from max_evol.tools.compiler.launcher.arguments import ARGUMENT
from max_evol.tools.compiler.launcher.lowering import Lowering
from max_evol.tools.compiler.launcher.merge import Trail, merge
from max_evol.tools.compiler.launcher.naming import Scope, parameter_name
from max_evol.tools.compiler.launcher.runs import Host, Run
from max_evol.tools.compiler.launcher.steps import (
    Assign,
    Body,
    Check,
    Fork,
    Node,
    Return,
    Start,
    Step,
    Var,
    inputs,
    leaves,
    walk,
)
from max_evol.tools.compiler.program import Branch, Function, ScalarArg, Statement, TensorArg
from max_evol.tools.compiler.static import Call, Expr, Sym

_AXES = {1: ("size",), 2: ("rows", "cols")}


def function(host: Host, lowering: Lowering, taken: Iterable[str], blend: bool) -> Function:
    def body(variant: checks.Variant) -> list[Statement]:
        runs = host.variants[variant]
        scope = Scope(set(taken), lowering.config_names())
        for name in host.signature.parameters:
            text = parameter_name(name)
            scope.names |= {f"{kind}{ARGUMENT}{name}": text for kind in ("", "int:", "float:")}
            scope.taken.add(text)
            if isinstance(runs[0].given[name], arguments.ArrayHint):
                scope.holders[text] = f"{ARGUMENT}{name}"
        steps, labels = tidied(runs, blend)
        return _Writer(host.name, lowering, labels, steps).block(steps, scope, [])

    variants = list(host.variants)
    returns = dict.fromkeys(_annotation(runs[0].returned) for runs in host.variants.values())
    return Function(
        name=host.name,
        parameters=checks.parameters(host.signature, variants),
        returns=" | ".join(returns),
        docstring=host.docstring,
        body=tuple(checks.dispatch(variants, body)),
    )


def tidied(runs: list[Run], blend: bool) -> tuple[Body, dict[object, str]]:
    pairs = [pair for run in runs for pair in run.labels.items()]
    labels = {key: name for key, (_, name) in sorted(pairs, key=lambda pair: pair[1][0])[::-1]}
    body = merge([Trail(run.steps, run.case is not None) for run in runs], blend)
    return cleanup.clean(body, labels), labels


class _Writer:
    def __init__(
        self, name: str, lowering: Lowering, labels: dict[object, str], body: Body
    ) -> None:
        self._name, self._lowering, self._labels = name, lowering, labels
        # What the user left unnamed is named after the kernel's parameter that receives it.
        for start in (step for step in walk(body) if isinstance(step, Start)):
            for parameter, arg in {**start.args, **start.options}.items():
                value = arg.value if isinstance(arg, ScalarArg) else arg
                if isinstance(arg, TensorArg):
                    labels.setdefault(
                        Var(arg.buffer), parameter.lower().removesuffix("_ptr") or "x"
                    )
                elif (isinstance(value, Call) and value.op == "if") or (isinstance(value, Sym) and "stride" not in parameter.lower()):
                    labels.setdefault(value, parameter)

    def block(self, body: Body, scope: Scope, facts: list[Expr]) -> list[Statement]:
        last_use = {
            n: at for at, step in enumerate(body) for s in walk((step,)) for n in cleanup.reads(s)
        }
        statements: list[Statement] = []
        for at, step in enumerate(body):
            statements += self._definitions(step, scope)
            needed = {name for name, last in last_use.items() if last > at}
            if isinstance(step, Assign):
                statements.append(self._assignment(step, scope, needed))
            elif isinstance(step, Check):
                statements.append(self._check(step, scope))
                facts = [*facts, *algebra.conjuncts(step.test)]
            elif isinstance(step, Start):
                for arg in step.args.values():
                    if isinstance(arg, TensorArg):
                        wanted = self._labels[Var(arg.buffer)]
                        scope.bind(
                            Var(arg.buffer),
                            wanted,
                            needed
                            | set(cleanup.reads(step))
                            | {a.buffer for a in step.args.values() if isinstance(a, TensorArg)},
                        )
                statements += self._lowering.statements(step, scope, facts)
            elif isinstance(step, Fork):
                then = self.block(step.then, scope.copy(), [*facts, step.test])
                otherwise = self.block(
                    step.otherwise, scope.copy(), [*facts, algebra.negation(step.test)]
                )
                statements.append(Branch(scope.text(step.test), tuple(then), tuple(otherwise)))
            elif isinstance(step, Return):
                statements.append(_normalised(f"return {scope.text(step.value)}"))
        return statements

    def _definitions(self, step: Step, scope: Scope) -> list[str]:
        exprs = [
            leaf for operand in inputs(step) for leaf in leaves(operand) if isinstance(leaf, Call)
        ]
        lines = []
        for expr in scope.unnamed(exprs, self._labels):
            text = scope.text(expr)
            scope.statics[expr] = scope.reserve(self._labels[expr])
            lines.append(f"{scope.statics[expr]} = {text}")
        return lines

    def _assignment(self, step: Assign, scope: Scope, needed: set[str]) -> str:
        value = scope.text(step.value)
        targets = [leaf for leaf in leaves(step.target) if isinstance(leaf, Var | Sym)]
        for target in targets:
            scope.bind(
                target, self._wanted(target, step, scope), needed | {t.name for t in targets}
            )
        if cleanup.is_measure(step) and len(targets) == 1:
            return (
                f"{scope.names[targets[0].name]} = {value}[{cleanup.axis_of(targets[0].name)[1]}]"
            )
        return _normalised(f"{scope.text(step.target)} = {value}")

    def _wanted(self, target: Var | Sym, step: Assign, scope: Scope) -> str:
        if target in self._labels:
            return self._labels[target]
        if not cleanup.is_measure(step):
            return "values" if isinstance(target, Var) else "number"
        assert isinstance(step.target, Node)
        array, axis = cleanup.axis_of(target.name)
        words = _AXES.get(len(step.target.operands))
        return f"{scope.names[array].rstrip('_')}_{words[axis] if words else f'dim{axis}'}"

    def _check(self, check: Check, scope: Scope) -> str:
        raised = check.otherwise
        message = scope.text(raised.message)
        if raised.unported:
            condition = scope.text(check.test)
            message = repr(f"{self._name} was ported for {condition} only (see {raised.unported})")
            note = f"{self._name} is specialised on {condition}, because of {raised.unported}."
            self._lowering.session.notes[note] = None
        return (
            f"if {scope.text(algebra.negation(check.test))}:\n    raise {raised.error}({message})"
        )


def _normalised(statement: str) -> str:
    """Without the brackets around a tuple that a statement does not need."""
    parsed: Any = ast.parse(statement).body[0]
    if isinstance(parsed, ast.Return) and len(getattr(parsed.value, "elts", ())) > 1:
        if isinstance(parsed.value, ast.Tuple):
            return f"return {ast.unparse(parsed.value)[1:-1]}"
    return ast.unparse(parsed)


def _annotation(value: Any) -> str:
    if tensors.is_traced(value):
        return "jax.Array"
    if isinstance(value, tuple) and value:
        return f"tuple[{', '.join(map(_annotation, value))}]"
    if value is None or isinstance(value, bool | int | float | str | list | dict):
        return (
            "None"
            if value is None
            else next(
                k for k in (bool, int, float, str, list, dict) if isinstance(value, k)
            ).__name__
        )
    return "object"
