"""Finding out how the ranks' steps differ, and the wording of that."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rankmesh._native import find_site
from rankmesh.comm.communicator import Communicator
from rankmesh.diagnostics.calls import table_of_calls
from rankmesh.diagnostics.wording import name_error, name_site
from rankmesh.errors import MismatchError
from rankmesh.gradients.buckets import GradientSpecs
from rankmesh.gradients.trees import Name

_MOST_SHOWN = 5
_MISSING = "missing"


class Account(NamedTuple):
    """One rank's step."""

    settings: dict[str, str]
    gradients: dict[Name, str]
    refusal: str
    site: str


def gather_accounts(
    comm: Communicator, settings: dict[str, str], specs: GradientSpecs, refusal: Exception | None
) -> list[Account]:
    gradients = {name: str(spec) for name, spec in specs.items()}
    reason = name_error(refusal) if refusal else ""
    own = Account(settings, gradients, reason, name_site(*find_site()))
    accounts: list[Account] = comm.all_gather_object(own)
    return accounts


def find_mismatch(comm: Communicator, accounts: Sequence[Account]) -> MismatchError | None:
    def listing(texts: Iterable[str]) -> str:
        rows = zip(texts, (each.site for each in accounts), strict=True)
        return table_of_calls(dict(enumerate(rows)), comm.group.ranks)

    if any(each.refusal for each in accounts):
        lines = listing(each.refusal or "no error" for each in accounts)
        error = MismatchError(f"a rank refused its own step of {comm.name!r}\n{lines}")
        error._follows_refusal = True
        return error
    for setting in accounts[0].settings:
        values = [each.settings[setting] for each in accounts]
        if len(set(values)) > 1:
            lines = listing(f"{setting}={value}" for value in values)
            return MismatchError(f"ranks disagree on the {setting} of {comm.name!r}\n{lines}")
    if all(each.gradients == accounts[0].gradients for each in accounts):
        return None
    reports = []
    for name in dict.fromkeys(name for each in accounts for name in each.gradients):
        texts = [each.gradients.get(name, _MISSING) for each in accounts]
        if len(set(texts)) > 1:
            reports.append(
                f"ranks disagree on gradient {name!r} of {comm.name!r}\n{listing(texts)}"
            )
    return MismatchError(_first_few(reports))


def report_change(first: GradientSpecs, now: GradientSpecs) -> ValueError:
    """For a step on which the ranks agree, and which does not fit the buckets."""
    changes = [
        f"  gradient {name!r} was {first.get(name, _MISSING)}, and is {now.get(name, _MISSING)}"
        for name in {**first, **now}
        if str(first.get(name)) != str(now.get(name))
    ]
    return ValueError(
        "every step must have the gradients of the first; make a new GradientSync for others\n"
        + _first_few(changes)
    )


def _first_few(reports: list[str]) -> str:
    left_out = len(reports) - _MOST_SHOWN
    return "\n".join(reports[:_MOST_SHOWN] + [f"and {left_out} more"] * (left_out > 0))
