"""Building a model without allocating its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.variables import Variable


@contextmanager
def deferred_weights() -> Iterator[dict[int, Any]]:
    """Variables made inside keep their initializers and no values. Yields what is assigned to them, by `id`."""
    construct = Variable.__init__

    # Keras refuses a variable with a ready value in this scope, and every `model.compile` makes one.
    def construct_lazily(self: Any, initializer: Any, shape: Any = None, dtype: Any = None, *a: Any, **kw: Any) -> None:
        if callable(initializer) or isinstance(initializer, str):
            construct(self, initializer, shape, dtype, *a, **kw)
        else:
            value = keras.ops.convert_to_tensor(initializer, dtype)
            construct(self, lambda *_, **__: value, tuple(value.shape), dtype or value.dtype, *a, **kw)

    Variable.__init__ = construct_lazily
    try:
        with keras.StatelessScope(initialize_variables=False) as scope:
            yield scope.state_mapping
    finally:
        Variable.__init__ = construct
        # Otherwise the next stateless scope to close, anywhere in Keras, would allocate them all.
        global_state.set_global_attribute("uninitialized_variables", [])
        global_state.set_global_attribute("global_seed_generator", None)
