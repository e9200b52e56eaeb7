"""Values that are made when first needed, by whichever thread needs them first."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    shared_property = cached_property
else:

    class shared_property(cached_property):
        """A `cached_property` that is made only once, which Python no longer promises from 3.12 on."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            super().__init__(function)
            self._making = threading.Lock()

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            with self._making:
                return super().__get__(instance, owner)
