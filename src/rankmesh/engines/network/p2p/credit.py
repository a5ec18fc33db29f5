"""Flow control of short messages, which a sender may send unasked until its credit is used up."""

from rankmesh.engines.network.endpoint import Endpoint

_MOST_CREDIT = 2**22


def credit_of(endpoint: Endpoint) -> int:
    """The bytes that each peer may send unasked. The peers share half of `unexpected_bytes`."""
    return min(endpoint.settings.unexpected_bytes // 2 // endpoint.transport.size, _MOST_CREDIT)


def cost_of(nbytes: int) -> int:
    """What it takes to hold a message, its description included."""
    return nbytes + 512
