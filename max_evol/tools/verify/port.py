"""Imports a candidate and traces its calls, as a GPU would see them or as a CPU would."""

import ast
import contextlib
import functools
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from max_evol.capture import data
from max_evol.capture.records import Array, Case, Group, Tree
from max_evol.compat import jax_core, jax_pallas
from max_evol.failure import Failure, FailureError, Kind, Step
from max_evol.tools.verify.cards import CARDS, DEFAULT_CARD, CardModel
from max_evol.tools.verify.records import CandidateModule
from max_evol.tools.verify.tpu.chips import CHIPS
from max_evol.tools.verify.transformations import pulled_back

_CARDS = {"gpu": CARDS[DEFAULT_CARD], **CARDS}
_ASSUMED = {
    **{name: AbstractDevice(card.kind, card.cores, "gpu") for name, card in _CARDS.items()},
    **{name: AbstractDevice(chip.kind, chip.cores, "tpu") for name, chip in CHIPS.items()},
}
_KEPT = 8  # modules


@dataclass(frozen=True)
class Port:
    """An imported candidate."""

    forward: Callable[..., Any]
    x64: bool
    pretend: str | None = None  # where it is told it runs: "cpu", "gpu" or a chip
    small_tiles: Any = None  # a Config under which small inputs span several blocks
    named: Callable[[str], Any] | None = None  # finds a script's further launcher
    for_cpu: ContextVar[bool] | None = None  # once set, a generated port traces that path alone
    module: types.ModuleType | None = None

    @contextlib.contextmanager
    def running(self, *, every_platform: bool = False) -> Iterator[None]:
        """Enter the settings under which the port is traced and called.

        A generated port then holds its kernels for one platform, or as for its user for all.
        """
        with _pretending(self.pretend), jax.enable_x64(self.x64), contextlib.ExitStack() as stack:
            stack.enter_context(
                warnings.catch_warnings(action="ignore", category=DeprecationWarning)
            )
            if self.for_cpu and not every_platform:
                stack.callback(self.for_cpu.reset, self.for_cpu.set(jax.default_backend() == "cpu"))
            yield

    def call(self, case: Case, arrays: dict[str, Any]) -> Any:
        """Call the port on a case's arguments, with its arrays taken from `arrays`."""
        keywords = {name: data.build(tree, arrays) for name, tree in case.kwargs.items()}
        function = self.named(case.entry) if case.entry and self.named else self.forward
        return function(*(data.build(tree, arrays) for tree in case.args), **keywords)

    def outputs(
        self, case: Case, arrays: dict[str, Any], around: Callable[[Any], Any] = lambda f: f
    ) -> dict[str, Any]:
        """Return the result's arrays by output key. Its form must be the source's.

        `around` wraps a forward pass that is differentiated.
        """
        result = self._vjp(case, arrays, around) if case.gradient else self.call(case, arrays)
        if case.outputs is None:
            return {f"leaf{i}": leaf for i, leaf in enumerate(jax.tree.leaves(result))}
        return dict(_match(case.outputs, result, "output"))

    def _vjp(self, case: Case, arrays: dict[str, Any], around: Any) -> dict[str, Any]:
        gradient = case.gradient
        assert gradient

        def results(chosen: dict[str, Any]) -> dict[str, Any]:
            found = dict(_match(gradient.result, self.call(case, arrays | chosen), "output"))
            return {key: found[key] for key in gradient.cotangents}

        values, pull_back = jax.vjp(around(results), {key: arrays[key] for key in gradient.inputs})
        given = {key: arrays[leaf.key] for key, leaf in gradient.cotangents.items()}
        # Where the source did not run, the results stand in for cotangents of the right shapes.
        fit = all(given[key].shape == value.shape for key, value in values.items())
        found = pulled_back(pull_back, values, given if fit else values)
        return values | {f"grad_{key}": value for key, value in found.items()}

    def trace(self, case: Case) -> Any:
        """Trace afresh, so that anything the module has kept from an earlier call shows."""
        inputs = abstract_inputs(case)
        traced = jax.jit(lambda arrays: self.outputs(case, arrays)).trace(inputs)
        if len(traced.jaxpr.invars) != len(inputs):  # JAX makes a parameter of a leaked tracer
            raise jax.errors.UnexpectedTracerError("a value of an earlier trace was used")
        return traced


def abstract_inputs(case: Case) -> dict[str, Any]:
    return {leaf.key: abstract(leaf) for leaf in data.inputs(case)}


def abstract(leaf: Array) -> Any:
    """Return an array's shape, and the dtype that JAX would give it."""
    dtype = jax.dtypes.canonicalize_dtype(data.dtype_named(leaf.dtype))
    return jax.ShapeDtypeStruct(leaf.shape, dtype)


def load(job: CandidateModule, pretend: str | None = None) -> Port:
    """Import the very bytes that were hashed, on the device that `pretend` names.

    A module may choose its path as it is imported.
    """
    job.candidate.read("compile")
    # Without a job's target, so that a module that was verified is not imported again to be timed.
    return _load(CandidateModule(job.candidate, job.names, small_tiles=job.small_tiles), pretend)


@functools.lru_cache(maxsize=_KEPT)
def _load(job: CandidateModule, pretend: str | None) -> Port:
    path = job.candidate.path
    module = types.ModuleType(f"port_{job.candidate.sha256[:16]}_{pretend}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look their module up
    code = compile(job.candidate.read("compile"), path, "exec", dont_inherit=True)
    try:
        with _pretending(pretend):
            exec(code, module.__dict__)
        x64 = bool(getattr(module, "REQUIRES_X64", False) or jax.config.jax_enable_x64)
    finally:
        jax.config.update("jax_enable_x64", False)  # the next candidate shares this process
    small = getattr(module, "SMALL_TILES", None)

    def named(name: str) -> Any:
        function = getattr(module, name)
        return functools.partial(function, config=small) if job.small_tiles else function

    for name in job.names:
        if callable(getattr(module, name, None)):
            for_cpu = vars(module).get("_FOR_CPU")
            return Port(named(name), x64, pretend, small, named, for_cpu, module)
    message = f"the module must define {' or '.join(f'`{name}`' for name in job.names)}"
    raise FailureError(Failure("compile", "structure", message, path))


@contextlib.contextmanager
def reporting_errors(
    job: CandidateModule, step: Step, classify: Callable[[str], Kind] | None = None
) -> Iterator[None]:
    """Turn what the candidate raises into a failure at its own line."""
    path = job.candidate.path
    try:
        yield
    except FailureError:
        raise
    except jax.errors.UnexpectedTracerError as error:
        message = "the module keeps a value from an earlier call, and uses it in a later one"
        raise FailureError(Failure(step, "mismatch", message, path)) from error
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        text = f"{type(error).__name__}: {str(error) or _statement(error)}"
        kind: Kind = classify(text) if classify else "exception"
        if "out of memory" in text.lower() and kind != "on_chip_memory":
            raise
        evidence = {"traceback": "".join(traceback.format_exception(error))[-4000:]}
        failure = Failure(step, kind, text[:1500], path, _line(error, path), evidence)
        raise FailureError(failure) from error


def is_own_refusal(job: CandidateModule, error: BaseException | None) -> bool:
    """Return whether this is a ValueError that a `raise` in the port made, and not a library."""
    if not isinstance(error, ValueError):
        return False
    frame, line = [*traceback.walk_tb(error.__traceback__)][-1]
    if frame.f_code.co_filename != job.candidate.path:
        return False
    statements = ast.walk(ast.parse(job.candidate.read("compile")))
    return any(isinstance(node, ast.Raise) and node.lineno == line for node in statements)


def _statement(error: BaseException) -> str:
    """Quote the line that raised, which is all that a bare assert has to say."""
    return f"`{traceback.extract_tb(error.__traceback__)[-1].line}` failed"


def _line(error: BaseException | None, path: str) -> int | None:
    """Return the port's innermost line. An error in lowering has the port's stack as its cause."""
    lines: list[int] = []
    while error:
        frames = traceback.walk_tb(error.__traceback__)
        lines += [line for frame, line in frames if frame.f_code.co_filename == path]
        error = error.__cause__
    return lines[-1] if lines else None


def _match(tree: Tree, value: Any, label: str) -> Iterator[tuple[str, Any]]:
    def wrong(wanted: str) -> FailureError:
        found = "an array" if hasattr(value, "dtype") else f"a {type(value).__name__}"
        found += f" of {len(value)}" if isinstance(value, tuple | list | dict) else ""
        message = f"{label} is {'None' if value is None else found}, but should be {wanted}"
        return FailureError(Failure("shapes", "shape", message))

    if isinstance(tree, Array):
        if not hasattr(value, "dtype") and not isinstance(value, int | float):
            raise wrong("an array")
        yield tree.key, jnp.asarray(value)
    elif not isinstance(tree, Group):
        if hasattr(value, "dtype") or value != tree.value:
            raise wrong(repr(tree.value))
    elif tree.kind == "dict":
        if not isinstance(value, dict) or set(value) != set(tree.keys):
            raise wrong(f"a dict with the keys {list(tree.keys)}")
        for key, item in zip(tree.keys, tree.items, strict=True):
            yield from _match(item, value[key], f"{label}[{key!r}]")
    else:
        if not isinstance(value, tuple | list) or len(value) != len(tree.items):
            raise wrong(f"a {tree.kind} of {len(tree.items)}")
        for i, item in enumerate(tree.items):
            yield from _match(item, value[i], f"{label}[{i}]")


@contextlib.contextmanager
def _pretending(place: str | None) -> Iterator[None]:
    """Tell the port that it runs on "cpu", "gpu" or a chip. None changes nothing."""
    assumed, card = _ASSUMED.get(place or ""), _CARDS.get(place or "", _CARDS["gpu"])
    platform = assumed.platform if assumed else place
    with contextlib.ExitStack() as stack:
        if platform:
            devices = [_described(assumed, card)] if assumed else jax.devices("cpu")
            stack.enter_context(jax_core.reporting_devices(platform, devices))
        if platform == "cpu":
            stack.enter_context(jax.default_device(devices[0]))
        stack.enter_context(naming_chip(place))
        yield


@contextlib.contextmanager
def naming_chip(place: str | None) -> Iterator[None]:
    """Tell Pallas which chip it lowers for, if `place` is one."""
    assumed, card = _ASSUMED.get(place or ""), _CARDS.get(place or "", _CARDS["gpu"])
    with contextlib.ExitStack() as stack:
        if assumed:
            stack.enter_context(use_abstract_mesh(AbstractMesh((), (), abstract_device=assumed)))
        if card is not _CARDS["gpu"]:
            stack.enter_context(jax_pallas.lowering_for(card.capability))
        yield


def _described(device: AbstractDevice, card: CardModel) -> Any:
    cores = {"core_count": device.num_cores, "num_cores": device.num_cores}
    names = {"platform": device.platform, "device_kind": device.device_kind}
    return types.SimpleNamespace(
        id=0,
        compute_capability=card.compute_capability,
        shared_memory_per_block_optin=card.shared_memory,
        **cores,
        **names,
    )
