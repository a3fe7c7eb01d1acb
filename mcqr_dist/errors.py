"""The errors and the warning that the package raises on purpose."""


class MCQRError(Exception):
    """Base of every deliberate error."""


class InputError(MCQRError, ValueError):
    """The data or the options cannot be used. The command line exits with status 2."""


class RankError(InputError):
    """The rows do not determine every coefficient: they are too few, or covariates are constant or collinear."""


class StorageError(MCQRError, RuntimeError):
    """The place that holds the data keeps failing. The data may be sound, so the same command can succeed later."""


class ClusterError(MCQRError, RuntimeError):
    """A cluster cannot be reached or cannot finish the work."""


class SolverError(MCQRError, RuntimeError):
    """A numerical routine failed, so there is no result to trust."""


class MCQRWarning(UserWarning):
    """Something about the data or the fit that changes how the result should be read."""
