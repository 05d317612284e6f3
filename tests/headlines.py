"""Reads the first line of a result of `verify`."""


def verdicts(result):
    """Returns that line without its last part, which names the engine that ran."""
    return result.headline.partition("; ran on ")[0]
