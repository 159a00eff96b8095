"""Writes a port's speed into its docstring, once that is known."""

import ast
from dataclasses import replace

from max_evol.compiler.emit.summary import with_speed
from max_evol.graph import modules, proofs
from max_evol.graph.context import RunContext
from max_evol.graph.state import State
from max_evol.tools.report import tpu
from max_evol.tools.verify.outputs import sizes


def noted(state: State, context: RunContext) -> State:
    """Return the state with a module that differs from the checked one in its docstring alone."""
    old, proof, timing = state.module, state.proof, state.timing
    assert old and proof
    if timing:
        figures = f"{timing.port.median_ms:.3g} ms on {timing.device}"
        figures += f", {timing.speedup:.2f} times the source's speed"
    elif state.tpu and (state.tpu.measured_ms or state.tpu.estimated_ms):
        figures = tpu.figure(state.tpu)
    else:
        return state
    before, speed = modules.read(old, "deliver"), f"{figures}, for {sizes(context.capture.bench)}"
    after = with_speed(before.decode("latin-1"), speed).encode("latin-1")
    if after == before or _code(after) != _code(before):
        return state
    new = modules.write(
        context,
        after,
        target=old.target,
        schedule=old.schedule,
        mutation="its speed in the docstring",
        author=old.author,
        parent=modules.row(context, old).key,
    )
    proof = proofs.carried_over(proof, old, new)
    timing = timing and replace(timing, sha256=new.sha256)
    modules.add_row(context, new)
    modules.record_passed(context, new, proof, timing)
    return state.model_copy(update={"module": new, "proof": proof, "timing": timing})


def _code(text: bytes) -> list[str]:
    return [ast.dump(node) for node in ast.parse(text).body[1:]]
