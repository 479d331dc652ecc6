"""The errors that rl_preproc raises. Each says what was found, what was expected and what to do."""


class RLPreprocError(Exception):
    """Base class of every error that rl_preproc raises on purpose."""


class CheckpointError(RLPreprocError, ValueError):
    """A checkpoint is missing, damaged or ambiguous."""


class UnsupportedError(CheckpointError):
    """A checkpoint uses something that cannot be reproduced faithfully."""


class UntrustedCodeError(CheckpointError):
    """A checkpoint needs its author's code, and `trust_code` is off."""


class InputError(RLPreprocError, ValueError):
    """Data or arguments do not fit the policy."""


class OutputError(RLPreprocError, RuntimeError):
    """A result cannot be written without harming what is already there."""


class SchedulingError(RLPreprocError, RuntimeError):
    """The cluster cannot run the plan."""
