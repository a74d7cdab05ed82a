"""Where a record is in its label file. Readers make locators, and patchers follow them."""

from dataclasses import dataclass

# The keys and indices that lead to a value in a JSON file, such as ("annotations", 17).
# It is a plain tuple because one is made for each of a million COCO boxes.
JsonPath = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class LineLocator:
    """A line of a text file, counted from 1."""

    number: int

    def __str__(self) -> str:
        return f"line {self.number}"


@dataclass(frozen=True, slots=True)
class XmlLocator:
    """An XML element, by its index among the children of `parent` that have its tag. No parent means the root."""

    tag: str
    index: int
    parent: "XmlLocator | None" = None

    def __str__(self) -> str:
        step = f"{self.tag} {self.index + 1}"
        return f"{self.parent}, {step}" if self.parent else step


@dataclass(frozen=True, slots=True)
class FrameLocator:
    """A frame of a video. It has no record of its own, since its boxes are listed by track."""

    number: int

    def __str__(self) -> str:
        return f"frame {self.number}"


Locator = JsonPath | LineLocator | XmlLocator | FrameLocator


def place_of(locator: Locator | None) -> str | None:
    """The locator as people read it: "line 3", "image 3, box 2" or "frames[3].labels[2]"."""
    if locator is None:
        return None
    if isinstance(locator, tuple):
        steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in locator]
        return "".join(steps).removeprefix(".")
    return str(locator)


def as_json_path(locator: Locator | None) -> JsonPath:
    """The locator of a record that was read from a JSON file."""
    assert isinstance(locator, tuple)
    return locator
