"""The installed module, or else what libraries use of it."""

from . import _installed


def set_abort_status(status: object) -> None:
    """The launcher ends the job whenever a rank fails, so nothing needs to be arranged."""


if __name__ == "__main__":
    from .__main__ import main

    main()
elif _installed.DIRECTORY:
    _installed.replace(__name__)
