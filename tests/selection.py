"""Which of the product of tests, configurations and rank counts is run."""

from configurations import BLOCKED, SHM

MARKERS = [
    "only_on(*engines, reason): about something that only these engines do",
    "by_default_on(*configurations): the others are worth their time only under --every-engine",
    "hosts_matter: by default also runs on the configurations that are only sampled",
    "exhaustive: runs only under --every-engine",
]

IN_FULL = ("mpi", "gloo", "shm+mpi")
SAMPLED = ("shm+mpi-blocked",)

# Three ranks are the fewest with unequal hosts and an order of folding; four make equal blocks.
PREFERRED_COUNTS = [3, 4, 2, 5, 6, 7, 8, 1]
PREFERRED_BLOCKED_COUNTS = [4, 5, 3, 6, 7, 8, 2, 1]


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def applies(item, configuration):
    mark = item.get_closest_marker("only_on")
    if mark is None:
        return True
    assert mark.kwargs.get("reason"), f"{item.nodeid}: only_on needs a reason"
    return configuration.engine in mark.args


def is_in_default_run(item, configuration):
    if item.get_closest_marker("exhaustive"):
        return False
    parameters, ranks = parameters_of(item), item.get_closest_marker("ranks")
    is_generic = parameters.get("path") == "generic"  # The other engines take that path anyway.
    is_for_others = ranks and ranks.kwargs.keys() & {"check", "reproducible"}
    if configuration == SHM and not (is_generic or is_for_others):
        return True
    if mark := item.get_closest_marker("by_default_on"):
        names = mark.args
    else:
        names = IN_FULL + (SAMPLED if item.get_closest_marker("hosts_matter") else ())
    if configuration != SHM and (configuration.name not in names or is_generic):
        return False
    if not ranks:
        return True
    preferred = PREFERRED_BLOCKED_COUNTS if configuration.hosts == BLOCKED else PREFERRED_COUNTS
    return parameters["_rank_count"] == min(ranks.args, key=preferred.index)
