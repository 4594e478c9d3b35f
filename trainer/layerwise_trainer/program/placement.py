"""Variable placement by bytes for a stock ParameterServerStrategy."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def balance_variables(strategy: tf.distribute.ParameterServerStrategy) -> None:
    """Put each new variable on the server that holds the fewest bytes so far, instead of on the next in turn.

    Call it before the model is built. Optimizer slots stay beside their variables, and each shard that a
    `variable_partitioner` makes is placed like a variable. Checkpoints do not depend on the placement.
    """
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise TypeError(f"balance_variables expects a ParameterServerStrategy, got {type(strategy).__name__}")
    # TensorFlow has no hook for this choice. It takes the server from a counter, so this sets the counter.
    extended = strategy.extended
    if extended._variable_count:
        raise ValueError("call balance_variables before any variable is created under the strategy's scope")
    create_in_turn = extended._create_variable_round_robin
    held_bytes = [0] * extended._num_ps

    def create_on_emptiest(next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        server = extended._variable_count = held_bytes.index(min(held_bytes))
        variable = create_in_turn(next_creator, **arguments)
        held_bytes[server] += (variable.shape.num_elements() or 1) * variable.dtype.size
        return variable

    extended._create_variable_round_robin = create_on_emptiest
