"""What the host code of a port calls, on every target."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.backend import get_backend


def _expect_indexable(*shapes: tuple) -> None:
    """The source has 64-bit offsets. The port indexes each dimension on its own."""
    for shape in shapes:
        flat = len(shape) == 1
        if max(shape) > jnp.iinfo(jnp.result_type(int) if flat else jnp.int32).max:
            advice = ": call it under jax.enable_x64(True)" if flat else ""
            raise ValueError(f"an array of shape {shape} is past the port's indices{advice}")


def _expect_nonempty(**sizes: int) -> None:
    """Raises for a size of 0 that leaves a kernel work to do, since no case checked that."""
    for name in (name for name, size in sizes.items() if not size):
        raise ValueError(f"{name} is 0: to port that, add such inputs to get_check_inputs()")


def _expect_32_bits(name: str, item: jax.Array) -> None:
    """Raises, when the port runs, if a number is past the 32 bits that its kernel takes."""

    def check(value: jax.Array) -> None:
        if not -(2**31) <= int(value) < 2**31:
            raise ValueError(f"{name} was ported for 32 bits, got {value}")

    if item.dtype == jnp.int64:
        jax.debug.callback(check, item)


def _summing_to(total: int, name: str, counts: jax.Array, size: int) -> jax.Array:
    """A count for each of `size` items. Raises, when the port runs, if they have another sum."""

    def check(found: jax.Array) -> None:
        if found != total:
            raise ValueError(f"{name} must be {found} for these counts, got {total}")

    def if_wrong(found: jax.Array) -> None:
        jax.lax.cond(found != total, lambda: jax.debug.callback(check, found), lambda: None)

    counts = jnp.broadcast_to(counts, (size,))
    here = get_backend().platform.replace("gpu", "cuda")  # no other can call this host back
    jax.lax.platform_dependent(counts.sum(), default=lambda _: None, **{here: if_wrong})
    return counts


def _with_gradient(backward: Callable) -> Callable:
    """`jax.custom_vjp` over the arguments that are arrays, which are also its residuals."""

    def call(function: Callable, *args: Any, config: Any = None) -> Any:
        def given(arrays: dict) -> list:
            return [arrays.get(position, arg) for position, arg in enumerate(args)]

        def pull_back(arrays: dict, cotangents: Any) -> tuple:
            floats = [x for x in jax.tree.leaves(cotangents) if x.dtype != jax.dtypes.float0]
            gradients = backward(floats, *given(arrays), config=config)
            return ({at: _sharded_like(gradients[at], jax.typeof(x)) for at, x in arrays.items()},)

        apply = jax.custom_vjp(lambda arrays: function(*given(arrays), config=config))
        apply.defvjp(lambda arrays: (apply(arrays), arrays), pull_back)
        return apply(_arrays_among(function, args))

    return lambda function: functools.wraps(function)(functools.partial(call, function))


def _with_vjp(vjp: Callable, without: tuple = ()) -> Callable:
    """`jax.custom_vjp` over the arguments that are arrays. `vjp` gives results and a pullback.

    The source refuses a gradient for the positions in `without`.
    """

    def call(function: Callable, *args: Any, config: Any = None) -> Any:
        return _call_with_vjp(function, vjp, _arrays_among(function, args, without), args, config)

    return lambda function: functools.wraps(function)(functools.partial(call, function))


def _call_with_vjp(
    function: Callable, vjp: Callable, arrays: dict, args: tuple, config: Any
) -> Any:
    types = {position: jax.typeof(x) for position, x in arrays.items()}
    others = [None if position in arrays else arg for position, arg in enumerate(args)]

    def given(arrays: dict) -> list:
        return [arrays.get(position, arg) for position, arg in enumerate(others)]

    def forward(arrays: dict) -> tuple:
        results, pullback = vjp(*given(arrays), config=config)
        return apply(arrays) if results is None else results, pullback

    def backward(pullback: Callable, cotangents: Any) -> tuple:
        gradients = pullback(cotangents if isinstance(cotangents, tuple) else (cotangents,))
        return ({at: _sharded_like(gradients[at], like) for at, like in types.items()},)

    apply = jax.custom_vjp(lambda arrays: function(*given(arrays), config=config))
    apply.defvjp(forward, backward)
    return apply(arrays)


def _saving(backward: Callable, /, **saved: Any) -> Callable:
    """Binds a backward pass to what it needs. The arrays become residuals, and the rest static."""
    leaves, tree = jax.tree.flatten(saved)
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    others = [None if at in arrays else leaf for at, leaf in enumerate(leaves)]

    def pullback(arrays: dict, grads: tuple) -> tuple:
        values = [arrays.get(at, leaf) for at, leaf in enumerate(others)]
        return backward(grads, **jax.tree.unflatten(tree, values))

    return jax.tree_util.Partial(pullback, arrays)


def _arrays_among(function: Callable, args: tuple, without: tuple = ()) -> dict:
    """By position. In `shard_map` all are made to vary, so a shared weight's gradient is summed."""
    arrays = {position: arg for position, arg in enumerate(args) if hasattr(arg, "ndim")}
    for position, name in enumerate(function.__code__.co_varnames[: len(args)]):
        is_float = function.__annotations__.get(name) in (float, float | None)
        if position in arrays and (is_float or position in without):
            arrays[position] = _without_gradient(name, arrays[position], is_float)
    types = [jax.typeof(x) for x in arrays.values()]
    return {position: _varying(x, types) for position, x in arrays.items()}


def _without_gradient(name: str, value: Any, is_float: bool) -> Any:
    """The value, which raises if it is differentiated: the source gives it no gradient."""

    def refuse(*_: Any) -> None:
        raise NotImplementedError(
            f"the source has no gradient for {'the float ' * is_float}`{name}`: pass it through"
            f" `jax.lax.stop_gradient`{', or make it a tensor in the source' * is_float}"
        )

    same = jax.custom_jvp(lambda x: x)
    same.defjvp(refuse)
    return same(value)


def _varying(x: Any, types: list) -> Any:
    """`x`, typed as varying over each axis of a `shard_map` over which one of `types` does."""
    axes = {axis for each in types for axis in each.manual_axis_type.varying}
    axes -= jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(sorted(axes)), to="varying") if axes else x


def _sharded_like(gradient: Any, primal: Any) -> Any:
    """A gradient, sharded as its argument's type is."""
    if gradient is None:
        return None
    if primal.sharding.mesh.explicit_axes:
        gradient = jax.reshard(gradient, primal.sharding)
    return _varying(gradient, [primal])
