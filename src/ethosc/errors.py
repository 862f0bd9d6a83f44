"""The failures that users are expected to meet. Anything else is a bug in ethosc."""


class Error(Exception):
    """An expected failure, with a message meant for people."""

    exit_status = 1


class InputError(Error):
    """A bad argument, or a file or value that cannot be read."""

    exit_status = 2


class CompileError(Error):
    """The model cannot meet what was asked."""


class VelaError(CompileError):
    """Vela refused a graph, crashed on it, did not finish, or is known to get it wrong."""


class SimulationError(Error):
    """A command stream does something that is invalid, or that the simulator does not model."""


class CompileWarning(UserWarning):
    """The compile succeeded, but with something that the user should know."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


def is_out_of_memory(error: BaseException) -> bool:
    """Also checks the message, because torch's CPU allocator has no error type of its own."""
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
