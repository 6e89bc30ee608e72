"""What makes an optimizer."""

from typing import Any, Protocol

import optax


class Factory(Protocol):
    """Makes an optimizer for a learning rate, as `optax.adamw` does."""

    def __call__(self, *, learning_rate: Any, **options: Any) -> optax.GradientTransformation: ...
