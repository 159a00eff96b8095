"""Builds a `Function` from its traced paths: merges them, runs the passes, and names values."""

import functools
from collections.abc import Iterable

from max_evol.compiler.host import algebra, argument_checks, arguments, passes, results
from max_evol.compiler.host.arguments import ARGUMENT
from max_evol.compiler.host.empty_inputs import lower_by_emptiness
from max_evol.compiler.host.launch_lowering import LaunchLowering
from max_evol.compiler.host.merge import TracedPath, merge
from max_evol.compiler.host.naming import NameScope, parameter_name
from max_evol.compiler.host.statements import (
    HostBranch,
    KernelLaunch,
    Precondition,
    TraceBody,
    TraceStatement,
)
from max_evol.compiler.host.traced_function import FunctionRun, TracedFunction
from max_evol.compiler.ir.host import (
    Assign,
    FunctionCall,
    HostConstant,
    Keyword,
    RaiseIf,
    Return,
    ShapeOf,
    SizeOf,
    TupleOf,
    Var,
    leaves,
    walk,
)
from max_evol.compiler.ir.host_printer import format_expr
from max_evol.compiler.ir.program import Branch, Function, ScalarArg, Statement, TensorArg
from max_evol.compiler.ir.static import Call, Expr, Sym

_AXES = {1: ("size",), 2: ("rows", "cols")}


def build_function(
    traced: TracedFunction, lowering: LaunchLowering, taken: Iterable[str], blend: bool
) -> Function:
    """Build the host IR of a traced function. Its variables avoid the names in `taken`."""

    def body(variant: argument_checks.ArgumentSpecs) -> list[Statement]:
        runs = traced.variants[variant]
        scope = NameScope(set(taken), lowering.config_names())
        for name in traced.signature.parameters:
            text = parameter_name(name)
            scope.names |= {f"{kind}{ARGUMENT}{name}": text for kind in ("", "int:", "float:")}
            scope.taken.add(text)
            if isinstance(runs[0].given[name], arguments.ArrayHint):
                scope.holders[text] = f"{ARGUMENT}{name}"
        labels = _labels(runs)
        merged = merge([TracedPath(run.steps, run.case is not None) for run in runs], blend)
        steps = passes.run_passes(merged, labels, scope.names.keys(), traced.name)
        return _BodyBuilder(traced.name, lowering, labels, steps).block(steps, scope, [])

    variants = list(traced.variants)
    returns = dict.fromkeys(
        results.value_type(runs[0].returned) for runs in traced.variants.values()
    )
    return Function(
        name=traced.name,
        parameters=argument_checks.parameters(traced.signature, variants),
        returns=tuple(returns),
        docstring=traced.docstring,
        body=tuple(argument_checks.dispatch(variants, body)),
        backward=traced.backward,
        former_name=traced.former_name,
        undifferentiated=tuple(sorted(traced.undifferentiated)),
    )


def delegates(root: TracedFunction, written: Function, traced: TracedFunction) -> bool:
    """Return whether `forward` does nothing but hand its arguments to `traced`."""
    if traced.backward:  # it takes its arguments by position alone
        return False
    own = list(root.signature.parameters.values())
    theirs = list(traced.signature.parameters.values())[: len(own)]
    if [(p.name, p.kind) for p in own] != [(p.name, p.kind) for p in theirs]:
        return False
    if any(a.default not in (a.empty, b.default) for a, b in zip(own, theirs, strict=True)):
        return False
    names = [parameter_name(parameter.name) for parameter in own]

    def handing_over(positional: int, variant: argument_checks.ArgumentSpecs) -> list[Statement]:
        # A flag is passed on as the constant that both functions check it against.
        constants = {spec.path: spec.detail for spec in variant if spec.kind == "constant"}
        values = [constants.get((p.name,), Var(name)) for p, name in zip(own, names, strict=True)]
        keywords = map(Keyword, names[positional:], values[positional:])
        return [Return(FunctionCall(traced.name, (*values[:positional], *keywords)))]

    calls = (functools.partial(handing_over, count) for count in range(len(names) + 1))
    return any(
        list(written.body) == argument_checks.dispatch(list(root.variants), call) for call in calls
    )


def _labels(runs: list[FunctionRun]) -> dict[object, str]:
    """Return the user's name for each value. The function's own wins over a helper's."""
    pairs = [pair for run in runs for pair in run.labels.items()]
    return {key: name for key, (_, name) in sorted(pairs, key=lambda pair: pair[1][0])[::-1]}


class _BodyBuilder:
    """Turns a merged trace into statements over the port's names, and lowers its launches."""

    def __init__(
        self, name: str, lowering: LaunchLowering, labels: dict[object, str], body: TraceBody
    ) -> None:
        self._name, self._lowering, self._labels = name, lowering, labels
        for step in walk(body):
            if isinstance(step, KernelLaunch):
                self._label_arguments(step)

    def _label_arguments(self, recorded: KernelLaunch) -> None:
        """Name what the user left unnamed after the kernel's parameter that receives it."""
        strides = {s for a in recorded.args.values() if isinstance(a, TensorArg) for s in a.strides}
        for name, arg in {**recorded.args, **recorded.options}.items():
            value = arg.value if isinstance(arg, ScalarArg) else arg
            is_choice = isinstance(value, Call) and value.op == "if"
            if isinstance(arg, TensorArg):
                self._labels.setdefault(Var(arg.buffer), name.lower().removesuffix("_ptr") or "x")
            elif is_choice or (isinstance(value, Sym) and value not in strides):
                self._labels.setdefault(value, name)

    def block(self, body: TraceBody, scope: NameScope, facts: list[Expr]) -> list[Statement]:
        """Build one block, at whose start the conditions in `facts` hold."""
        last_use = {
            n: at for at, step in enumerate(body) for s in walk((step,)) for n in passes.reads(s)
        }
        statements: list[Statement] = []
        for at, step in enumerate(body):
            statements += self._definitions(step, scope)
            needed = {name for name, last in last_use.items() if last > at}
            if isinstance(step, Assign):
                statements += self._assignment(step, scope, needed)
            elif isinstance(step, Precondition):
                statements.append(self._check(step, scope))
                facts = [*facts, *algebra.conjuncts(step.test)]
            elif isinstance(step, KernelLaunch):
                buffers = [a.buffer for a in step.args.values() if isinstance(a, TensorArg)]
                for buffer in map(Var, buffers):
                    scope.bind(buffer, self._labels[buffer], {*needed, *buffers})
                statements += lower_by_emptiness(self._lowering.statements, step, scope, facts)
            elif isinstance(step, HostBranch):
                then = self.block(step.then, scope.copy(), [*facts, step.test])
                otherwise = self.block(
                    step.otherwise, scope.copy(), [*facts, algebra.negation(step.test)]
                )
                statements += [Branch(scope.resolve(step.test), tuple(then), ()), *otherwise]
            elif isinstance(step, Return):
                statements.append(Return(scope.resolve(step.value)))
        return statements

    def _definitions(self, step: TraceStatement, scope: NameScope) -> list[Statement]:
        """Assign the numbers in a statement that the user named and no variable holds yet."""
        exprs = [
            leaf
            for operand in step.operands()
            for leaf in leaves(operand)
            if isinstance(leaf, Call)
        ]
        statements: list[Statement] = []
        for expr in scope.unnamed(exprs, self._labels):
            value = scope.resolve(expr)
            scope.statics[expr] = scope.reserve(self._labels[expr])
            statements.append(Assign(Var(scope.statics[expr]), value))
        return statements

    def _assignment(self, step: Assign, scope: NameScope, needed: set[str]) -> list[Statement]:
        value = scope.resolve(step.value)
        targets = [leaf for leaf in leaves(step.target) if isinstance(leaf, Var | Sym)]
        kept = needed | {target.name for target in targets}
        names = [scope.bind(target, self._wanted(target, step, scope), kept) for target in targets]
        if isinstance(value, ShapeOf) and len(targets) == 1:
            return [Assign(Var(names[0]), SizeOf(value.array, passes.axis_of(targets[0].name)[1]))]
        target = scope.resolve(step.target)
        return [] if target == value else [Assign(target, value)]

    def _wanted(self, target: Var | Sym, step: Assign, scope: NameScope) -> str:
        if target in self._labels:
            return self._labels[target]
        if not passes.is_measure(step):
            return "result" if isinstance(target, Var) else "number"
        assert isinstance(step.target, TupleOf)
        array, axis = passes.axis_of(target.name)
        words = _AXES.get(len(step.target.items))
        return f"{scope.names[array].rstrip('_')}_{words[axis] if words else f'dim{axis}'}"

    def _check(self, check: Precondition, scope: NameScope) -> RaiseIf:
        message = scope.resolve(check.message)
        if check.unported:
            condition, place = format_expr(scope.resolve(check.test)), check.unported
            message = HostConstant(f"{self._name} was ported for {condition} only (see {place})")
            note = f"{self._name} is specialised on {condition}, because of {place}."
            self._lowering.trace_state.notes[note] = None
        return RaiseIf(scope.resolve(algebra.negation(check.test)), check.error, message)
