"""The checks of arguments."""

import jax
import jax.numpy as jnp


def _expect(name: str, array: jax.Array, ndim: int, dtype: jax.typing.DTypeLike) -> None:
    """Raises unless an argument has the rank and the type that it was ported for."""
    wanted = f"{name} was ported as a {ndim}-D {jnp.dtype(dtype)} array"
    if not hasattr(array, "ndim"):
        raise TypeError(f"{wanted}, got {array!r}")
    if array.ndim != ndim or jnp.result_type(array) != jnp.result_type(dtype):
        raise TypeError(f"{wanted}, got {array.dtype}{list(array.shape)}")


def _expect_value(value: object, /, **arguments: object) -> None:
    """Raises unless each argument has the one value that it was ported for."""
    for name, x in arguments.items():
        given = bool(x) if isinstance(value, bool) else x
        if (given is not None) if value is None else (given != value):
            raise ValueError(f"{name} was ported as {value!r} only")


def _is_traced(number: object) -> bool:
    return isinstance(number, jax.core.Tracer)


def _expect_static(**numbers: object) -> None:
    """Raises for a traced number whose value decides which code runs."""
    for name in (name for name, x in numbers.items() if _is_traced(x)):
        raise TypeError(
            f"`{name}` is compiled into the kernel, so it cannot be traced: pass a Python number,"
            " and under `jax.jit` name it in `static_argnames`"
        )


def _expect_type(name: str, array: jax.Array, *dtypes: jax.typing.DTypeLike) -> jnp.dtype:
    """An argument's type, which must be one of those that it was ported for."""
    if not hasattr(array, "dtype") or jnp.result_type(array) not in dtypes:
        wanted = " or ".join(jnp.dtype(dtype).name for dtype in dtypes)
        raise TypeError(
            f"{name} was ported as a {wanted} array, got {getattr(array, 'dtype', array)}"
        )
    return jnp.result_type(array)
