"""Which of the product of tests, configurations and rank counts is run."""

from collections import Counter

from configurations import BLOCKED, SHM

MARKERS = [
    "only_on(*engines, reason): about something that only these engines do",
    "by_default_on(*configurations): the others are worth their time only under --every-engine",
    "hosts_matter: by default also runs where each host has a block of ranks",
    "exhaustive: runs only under --every-engine, which `make test-all` gives",
    "needs(*modules): skips unless they are installed",
]

# Beside shm, the default run has every test on this one, which goes through the most code.
IN_FULL = "shm+mpi"
# On these it has one case in so many.
SAMPLED = ("mpi", "gloo")
SAMPLED_IF_HOSTS_MATTER = ("shm+gloo-blocked",)
CASES_PER_SAMPLE, CASES_PER_SAMPLE_IN_FULL = 4, 2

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
        return (
            not ranks or parameters["_rank_count"] not in sorted(n for n in ranks.args if n > 3)[1:]
        )
    if mark := item.get_closest_marker("by_default_on"):
        names = mark.args
    else:
        names = IN_FULL, *SAMPLED
        names += SAMPLED_IF_HOSTS_MATTER if item.get_closest_marker("hosts_matter") else ()
    if configuration != SHM and (configuration.name not in names or is_generic):
        return False
    if not ranks:
        return True
    preferred = PREFERRED_BLOCKED_COUNTS if configuration.hosts == BLOCKED else PREFERRED_COUNTS
    return parameters["_rank_count"] == min(ranks.args, key=preferred.index)


def sample(items):
    """Drops most of the cases that IN_FULL has too, and every other one of its own.

    It has no Gloo, so there the first case of every test stays, and not only of every file.
    """
    seen, kept = Counter(), []
    in_full = {each.function for each in items if configuration_name(each) == IN_FULL}
    on_shm = {each.function for each in items if configuration_name(each) == SHM.name}
    for item in items:
        if configuration_name(item) not in (None, SHM.name, IN_FULL) and item.function in in_full:
            name = configuration_name(item)
            key = name, item.function if "gloo" in name else item.path
            seen[key] += 1
            if (seen[key] - 1) % CASES_PER_SAMPLE:
                continue
        elif configuration_name(item) == IN_FULL and item.function in on_shm:
            seen[item.function] += 1
            if (seen[item.function] - 1) % CASES_PER_SAMPLE_IN_FULL:
                continue
        kept.append(item)
    return kept


def configuration_name(item):
    return getattr(parameters_of(item).get("configuration"), "name", None)
