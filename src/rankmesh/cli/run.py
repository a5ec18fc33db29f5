"""`rankmesh run`."""

import os
import sys
from typing import Any

import click
from click.core import ParameterSource

from rankmesh import settings
from rankmesh.bootstrap.commands import MAX_RANKS
from rankmesh.cli.order import Order
from rankmesh.errors import UnsupportedError
from rankmesh.launcher.policy import CHOICES, MAX_RESTARTS, MOST_RESTARTS, FailurePolicy
from rankmesh.settings import GRACE_SECONDS


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # As with python, whatever follows `-m MODULE` belongs to the module.
        takes_value = {
            name
            for option in self.params
            if isinstance(option, click.Option) and not option.is_flag
            for name in option.opts
        }
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] != "--":
            if args[index] == "-m":
                args = [*args[: index + 1], "--", *args[index + 1 :]]
                break
            index += 2 if args[index] in takes_value else 1
        return super().parse_args(ctx, args)


def _setting_options(command: Any) -> Any:
    for name, rule in reversed(settings.RULES.items()):
        flag = name.replace("_", "-")
        if isinstance(settings.Settings._field_defaults[name], bool):
            option = click.option(f"--{flag}/--no-{flag}", default=None, help=rule.meaning)
        else:
            text = f"{rule.meaning} Takes {rule.allowed}."
            option = click.option(f"--{flag}", metavar="VALUE", help=text)
        command = option(command)
    return command


@click.command(
    cls=_RunCommand,
    context_settings={"allow_interspersed_args": False},
    short_help="Run a script or a module in several processes.",
    epilog="Example: rankmesh run -n 4 --label train.py --epochs 3",
)
@click.option(
    "-n",
    "ranks",
    type=click.IntRange(1, MAX_RANKS),
    required=True,
    metavar="N",
    help="How many ranks.",
)
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.option("--label", is_flag=True, help="Start each line of output with its rank.")
@click.option("--mpi4py", is_flag=True, help="Have `import mpi4py` give rankmesh.MPI in this job.")
@click.option("--bind/--no-bind", default=True, help="Give ranks cores of their own if they fit.")
@click.option(
    "--grace",
    type=click.FloatRange(min=0),
    default=GRACE_SECONDS,
    metavar="SECONDS",
    show_default=True,
    help="How long ranks may go on after a failure, and after a signal to stop.",
)
@click.option(
    "--on-failure",
    type=click.Choice(CHOICES),
    default="stop",
    show_default=True,
    help="When a rank is lost: end the job, let the others go on, or also start a replacement.",
)
@click.option(
    "--max-restarts",
    type=click.IntRange(0, MOST_RESTARTS),
    default=MAX_RESTARTS,
    metavar="N",
    show_default=True,
    help="How many replacements `--on-failure replace` starts in all.",
)
@_setting_options
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    ranks: int,
    is_module: bool,
    label: bool,
    mpi4py: bool,
    bind: bool,
    grace: float,
    on_failure: str,
    max_restarts: int,
    script: str,
    arguments: tuple[str, ...],
    **flags: Any,
) -> None:
    """Run SCRIPT with its ARGUMENTS in N processes, and exit with the first failure's code.

    Rank 0 gets the standard input.
    """
    if not is_module and not os.path.exists(script):
        raise click.UsageError(f"there is no script {script!r}; give a Python file, or -m MODULE")
    source_of = click.get_current_context().get_parameter_source
    if source_of("max_restarts") is ParameterSource.COMMANDLINE and on_failure == "stop":
        raise click.UsageError("--max-restarts has no effect without --on-failure replace")
    given = {name: value for name, value in flags.items() if value is not None}
    policy = FailurePolicy(on_failure, max_restarts)
    try:
        environment = settings.as_environment(given)
        policy.check_engine(settings.resolve(given).engine)
    except (ValueError, UnsupportedError) as error:
        raise click.UsageError(str(error)) from None
    order = Order(
        ranks, script, arguments, environment, is_module, label, mpi4py, bind, grace, policy
    )
    sys.exit(order.run())
