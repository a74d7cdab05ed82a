"""A view's last few answers, since the methods ask about the same boxes several times."""

from collections.abc import Callable
from typing import Generic, TypeVar

from boxaudit_core.geometry import Array

T = TypeVar("T")
KEPT = 8


class Recent(Generic[T]):
    """By whole batch. A box's last digits depend on its batch, and an answer must not depend on earlier questions."""

    def __init__(self) -> None:
        self._answers: dict[bytes, T] = {}

    def get(self, xyxy: Array, compute: Callable[[Array], T]) -> T:
        key = xyxy.tobytes()
        self._answers[key] = answer = self._answers.pop(key) if key in self._answers else compute(xyxy)
        if len(self._answers) > KEPT:
            del self._answers[next(iter(self._answers))]
        return answer
