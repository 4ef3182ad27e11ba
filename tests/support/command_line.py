"""Running the ``skexpert`` command in the test's own process."""

import shlex

from skexpert.cli import main


def run_command(line):
    """Run ``skexpert`` with the arguments in ``line``, and return its exit status."""
    return main(shlex.split(line))
