"""Reads the first line of a result of `verify`."""

import re


def verdicts(result):
    """Returns that line without its last part, which names the engine that ran."""
    return result.headline.partition("; ran on ")[0]


def verdicts_but_for_experts(result):
    """Also leaves out the experts that were not reached. A random router never chooses some of them."""
    return re.sub(r"; not reached: \d+ of \d+ experts$", "", verdicts(result))
