"""The errors that the compiler raises on purpose."""


class CompileError(Exception):
    """A program cannot be compiled. The message names the cause.

    `location` is `file:line:column`, or empty where the fault has no place in a source.
    """

    def __init__(self, message: str, location: str = "") -> None:
        super().__init__(f"{location}: {message}" if location else message)
        self.message = message
        self.location = location


class NotOneGraph(CompileError):
    """`torch.compile` can run the model, with Python around or between its graphs."""


class OverlapError(CompileError):
    """The arguments overlap in a way that no graph can follow."""


class LoadError(Exception):
    """A saved model is damaged, too new, or for another machine."""
