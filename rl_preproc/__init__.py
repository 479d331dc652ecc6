"""A trained RLlib policy as a Ray Data stage that feeds Ray Train."""

import os as _os
from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from rl_preproc.errors import (
    CheckpointError,
    InputError,
    OutputError,
    RLPreprocError,
    SchedulingError,
    UnsupportedError,
    UntrustedCodeError,
)
from rl_preproc.imports import paused_gc as _paused_gc

if TYPE_CHECKING:
    from rl_preproc.checkpoints.ranking import best_checkpoint, rank_checkpoints
    from rl_preproc.cluster.connection import start_ray
    from rl_preproc.data.preprocessor import PolicyPreprocessor
    from rl_preproc.evaluation.evaluate import evaluate
    from rl_preproc.evaluation.pictures import plot_learning_curves, plot_returns, record_gif
    from rl_preproc.evaluation.rollouts import rollouts
    from rl_preproc.features.job import generate_features
    from rl_preproc.policy.policy import Policy
    from rl_preproc.training.loader import get_loader
    from rl_preproc.training.trainer import PolicyTorchTrainer
    from rl_preproc.training.worker import get_policy, get_preprocessor
    from rl_preproc.verification.verify import verify

# ONNX Runtime reads this when it is imported, and otherwise reports to Microsoft. Each of our workers passes here.
_os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Loaded on first use, so that `--help` and Ray workers do not pay for torch and RLlib.
_HOMES = {
    "Policy": "policy.policy",
    "PolicyPreprocessor": "data.preprocessor",
    "PolicyTorchTrainer": "training.trainer",
    "get_loader": "training.loader",
    "get_policy": "training.worker",
    "get_preprocessor": "training.worker",
    "start_ray": "cluster.connection",
    "best_checkpoint": "checkpoints.ranking",
    "rank_checkpoints": "checkpoints.ranking",
    "evaluate": "evaluation.evaluate",
    "plot_learning_curves": "evaluation.pictures",
    "plot_returns": "evaluation.pictures",
    "record_gif": "evaluation.pictures",
    "rollouts": "evaluation.rollouts",
    "generate_features": "features.job",
    "verify": "verification.verify",
}

__all__ = [
    "CheckpointError",
    "InputError",
    "OutputError",
    "Policy",
    "PolicyPreprocessor",
    "PolicyTorchTrainer",
    "RLPreprocError",
    "SchedulingError",
    "UnsupportedError",
    "UntrustedCodeError",
    "best_checkpoint",
    "evaluate",
    "generate_features",
    "get_loader",
    "get_policy",
    "get_preprocessor",
    "plot_learning_curves",
    "plot_returns",
    "rank_checkpoints",
    "record_gif",
    "rollouts",
    "start_ray",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rl_preproc' has no attribute {name!r}")
    with _paused_gc():
        return getattr(_import_module(f"rl_preproc.{_HOMES[name]}"), name)
