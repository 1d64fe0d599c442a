"""Errors that a user can fix. Each message names the cause and the fix."""


class Ds3lError(Exception):
    """The operation could not be completed. The command line exits with status 1."""


class InputError(Ds3lError, ValueError):
    """An argument or an input file is invalid. The command line exits with status 2."""


class NoReadableImageError(InputError):
    """None of the input files can be decoded."""


class TrainingInterrupted(KeyboardInterrupt):
    """SIGINT or SIGTERM stopped training. The message has the command that resumes it."""


class UnreadableImageError(Exception):
    """A file cannot be decoded. The message gives the reason."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type's name if it has none."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
