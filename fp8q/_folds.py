"""What smoothing did to a model: the powers of two that it moved from one weight into others."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

LEAST_EXPONENT, MOST_EXPONENT = -3, 6  # ten values, so that each is one digit


@dataclass(frozen=True)
class Fold:
    """Each channel of an activation is divided by a power of two where it is made, and multiplied where it is read.

    Weights go by their names on disk, each with the axis that has the channels: -1, or -2.
    """

    exponents: str  # a digit for each channel, which counts from LEAST_EXPONENT
    divided: dict[str, int]  # a norm's or a linear's weight and bias; in a fused qkv or gate_up, only the last rows
    multiplied: dict[str, int]  # the matrices that read the activation
    head_size: int = 1  # a reader with more columns than there are channels takes each head several times in a row

    @property
    def weights(self) -> Iterator[str]:
        yield from self.divided
        yield from self.multiplied

    def fits(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        """Whether it can be applied to weights of these shapes. A manifest may hold anything."""
        channels, axes = len(self.exponents), self.divided | self.multiplied
        if not (self.exponents.isascii() and self.exponents.isdigit()):
            return False
        if self.head_size < 1 or channels % self.head_size:
            return False
        if not all(axis in (-1, -2) and len(shapes.get(name, ())) >= -axis for name, axis in axes.items()):
            return False
        makes_all = all(shapes[name][axis] >= channels for name, axis in self.divided.items())
        return makes_all and all(shapes[name][axis] % channels == 0 for name, axis in self.multiplied.items())
