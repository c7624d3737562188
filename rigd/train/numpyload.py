"""Builds NumPy's values from what a pickle says about them, for NumPy 1 and 2.

NumPy's own unpickling trusts the file: it can be made to take raw bytes for pointers to objects. So only
public constructors are used here. Each function takes the numpy module, since rigd does not depend on it,
and then the arguments and the state that were pickled. Classes and functions among those are given by name.
"""

from collections.abc import Callable
from typing import Any

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def _dtype(np: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    code = str(arguments[0])
    _, byte_order, subarray, names, fields, size_bytes = state[:6]
    if subarray:
        return np.dtype(subarray)
    if names is not None:
        formats, offsets = ([fields[name][place] for name in names] for place in (0, 1))
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size_bytes})
    if code in ("M8", "m8"):
        unit, count = state[8][1][:2]
        code += f"[{count}{unit.decode()}]"
    return np.dtype(byte_order + code)


def _array(np: Any, _: tuple[Any, ...], state: Any) -> Any:
    _, shape, dtype, is_fortran, data = state
    if isinstance(data, list):  # Objects are pickled one by one, in C order.
        return np.fromiter(data, dtype).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy(order="K")


def _scalar(np: Any, arguments: tuple[Any, ...], _: Any) -> Any:
    dtype, data = arguments
    return np.frombuffer(bytearray(data), dtype)[0] if data else np.zeros((), dtype)[()]


def _seed_sequence(np: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    entropy, spawned, _, pool_size, spawn_key = (state or arguments[2])[:5]
    return np.random.SeedSequence(
        entropy, spawn_key=spawn_key, pool_size=pool_size, n_children_spawned=spawned
    )


def _bit_generator(np: Any, _: tuple[Any, ...], state: Any) -> Any:
    state, seed_sequence = state if isinstance(state, tuple) else (state, None)  # NumPy 1 saves no seed.
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError(f"it is not one of {', '.join(_BIT_GENERATORS)}")
    generator = getattr(np.random, state["bit_generator"])(seed_sequence)
    generator.state = state
    return generator


def _generator(np: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    return np.random.Generator(_bit_generator(np, (), state) if state else arguments[0])


def _random_state(np: Any, _: tuple[Any, ...], state: Any) -> Any:
    generator = np.random.RandomState(_bit_generator(np, (), state))
    generator.set_state(state)
    return generator


# By the name under which NumPy pickles them.
BUILDERS: dict[str, Callable[[Any, tuple[Any, ...], Any], Any]] = {
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": _array,
    "numpy._core.multiarray._reconstruct": _array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": _seed_sequence,
    "numpy.random._pickle.__bit_generator_ctor": _bit_generator,
    "numpy.random._pickle.__generator_ctor": _generator,
    "numpy.random._pickle.__randomstate_ctor": _random_state,
}
