"""The ways in which a label can be wrong, as the scorer tells them apart.

They are finer than the error types that users see, because each gets a rate of its own: a dataset full of shifted
boxes may have no loose ones. Stored trees have an output for each that their release knew, in this order.
"""

from enum import IntEnum

from boxaudit_core.records import ErrorType


class Fault(IntEnum):
    NONE = 0
    WRONG_CLASS = 1
    SHIFTED = 2
    # Too loose or too tight, on one side or all round.
    LOOSE = 3
    # One box around two objects.
    MERGED = 4
    ON_NOTHING = 5
    # A second box on one object.
    DOUBLED = 6
    # Every object of one class in the image has the same wrong class.
    STUCK_CLASS = 7


FAULTS_OF_TYPE: dict[ErrorType, list[Fault]] = {
    "wrong_class": [Fault.WRONG_CLASS, Fault.STUCK_CLASS],
    "misplaced": [Fault.SHIFTED, Fault.LOOSE, Fault.MERGED],
    "spurious": [Fault.ON_NOTHING, Fault.DOUBLED],
}
