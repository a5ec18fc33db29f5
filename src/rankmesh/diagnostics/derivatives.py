"""How the calls of rankmesh.autograd appear in a record, and in a report."""

from typing import NamedTuple

FUNCTIONS = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all"),
    *("broadcast", "shift", "replicate", "split"),
)

# Those of a Serial. A plain tuple is several times as quick to make and to take apart.
SerialFields = tuple[int, int, int, int]


class Serial(NamedTuple):
    """Tells a call from every other on its communicator, and is the same on all ranks.

    Attributes:
        collectives: How many of the package's calls had communicated when this one ended.
        since: How many that do not communicate had been made since then, this one included.
        function: The place in FUNCTIONS of the forward call.
        derivation: A 1, and then a bit for each derivative taken: 1 for forward mode.
    """

    collectives: int
    since: int
    function: int
    derivation: int

    def derived(self, is_tangent: bool) -> "Serial":
        return Serial(*derive(self, is_tangent))


def derive(serial: SerialFields, is_tangent: bool) -> SerialFields:
    collectives, since, function, derivation = serial
    return collectives, since, function, 2 * derivation + is_tangent


def describe_derivative(serial: Serial) -> str:
    """'backward of ag.all_gather #17'."""
    if serial.derivation == 1:
        return f"ag.{FUNCTIONS[serial.function]} within a backward pass"
    passes = ("tangent" if bit == "1" else "backward" for bit in bin(serial.derivation)[:2:-1])
    number = f"#{serial.collectives}" + f"+{serial.since}" * bool(serial.since)
    return " of ".join([*passes, f"ag.{FUNCTIONS[serial.function]} {number}"])


def encode_shift(steps: int, periodic: bool, size: int) -> int:
    """As a record's root, by which the ranks compare them."""
    code = 2 * size + 1 + steps % size if periodic else size + max(-size, min(steps, size))
    return code % 2**16


def describe_shift(root: int, size: int) -> str:
    if root > 2 * size:
        return f"steps={root - 2 * size - 1}, periodic=True"
    return f"steps={root - size}"
