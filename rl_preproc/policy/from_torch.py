"""`Policy.from_torch`: check a user's module, and describe it as data wherever that gives the same answers."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import FunctionType

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from rl_preproc.checkpoints import user_files
from rl_preproc.checkpoints.description import TORCH_MODULE, Description, Part, UserCode, read_env
from rl_preproc.errors import InputError, UnsupportedError
from rl_preproc.graph.calls.recorder import NotRecordable, record
from rl_preproc.graph.calls.vocabulary import tensors_in
from rl_preproc.graph.networks import build_network
from rl_preproc.graph.networks.torch_module import as_argument, as_inputs
from rl_preproc.graph.parts import TensorsByName
from rl_preproc.graph.torch_state import default_torch_state
from rl_preproc.spaces import categories, examples, fits_shape, format_space, leaves

_CHECKED_ROWS = (1, 5, 17)


@dataclass(frozen=True)
class _Trial:
    """A module, and how it is given random observations."""

    module: torch.nn.Module
    space: Space
    input_type: str | None = None

    @property
    def label(self) -> str:
        return type(self.module).__name__

    def batch_of(self, rows: int) -> TensorsByName:
        batch = examples(self.space, "obs", rows, np.random.default_rng(rows))
        return as_inputs(self.space, {name: torch.tensor(x) for name, x in batch.items()}, self.input_type)

    def run(self, inputs: TensorsByName) -> torch.Tensor:
        return self.module(as_argument(self.space, inputs))


def describe_module(
    module: torch.nn.Module,
    observation_space: Space,
    action_space: Space,
    env_id: str | None,
    env_config: Mapping[str, object] | None,
) -> Description:
    _check_arguments(module, observation_space, action_space)
    if env_id is not None and not isinstance(env_id, str):
        raise InputError(f"env_id is a {type(env_id).__name__}; expected a gymnasium id such as 'CartPole-v1'.")
    observation_space, action_space = copy.deepcopy((observation_space, action_space))
    with default_torch_state(), torch.random.fork_rng(devices=[]):
        trial = _with_input_type(_Trial(_own_copy(module), observation_space))
        for rows in _CHECKED_ROWS:
            _check_output(trial, action_space, rows)
        _check_rows_are_independent(trial)
        policy = Description(
            algorithm=None,
            ray_version=None,
            api_stack="torch",
            **read_env({"env": env_id, "env_config": dict(env_config or {})}),
            module_id="default_policy",
            agent_id=None,
            observation_space=observation_space,
            observation_steps=[],
            network_space=observation_space,
            network=Part(TORCH_MODULE, {"action_space": action_space, "input_type": trial.input_type}),
            weights={},
            action_steps=[],
            action_space=action_space,
            unsquash=False,
            clip=False,
        )
        try:
            return _as_data(policy, trial)
        except NotRecordable as error:
            return _as_code(policy, trial, str(error))
        except Exception as error:  # The module itself has run, so it is still a policy.
            return _as_code(policy, trial, f"its calls cannot be repeated ({_summary(error)})")


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def _check_arguments(module: object, observation_space: object, action_space: object) -> None:
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"module is a {type(module).__name__}; expected an instance of torch.nn.Module.")
    if not isinstance(observation_space, Space) or not isinstance(action_space, Space):
        raise InputError(
            f"the spaces are a {type(observation_space).__name__} and a {type(action_space).__name__}; expected "
            "gymnasium's, as in env.observation_space and env.action_space."
        )
    for leaf in leaves(observation_space, "obs"):
        if type(leaf.space) not in (Box, Discrete, MultiDiscrete, MultiBinary):
            raise UnsupportedError(
                f"the space {type(leaf.space).__name__} is not supported; Box, Discrete, MultiDiscrete, MultiBinary, "
                "Dict and Tuple are."
            )
    is_float_box = isinstance(action_space, Box) and np.issubdtype(action_space.dtype, np.floating)
    if not is_float_box and not categories(action_space):
        raise UnsupportedError(
            f"from_torch does not support the action space {action_space}; expected Discrete, MultiDiscrete or a Box "
            "of floats."
        )


def _own_copy(module: torch.nn.Module) -> torch.nn.Module:
    """The module on the CPU and in eval mode, without the wrappers of training and without 16-bit weights."""
    module = getattr(module, "_orig_mod", module)  # What torch.compile wraps.
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _own_copy(module.module)
    # torch cannot copy what a module has kept from a forward pass with gradients.
    kept = [x for part in module.modules() for x in tensors_in(vars(part)) if not x.is_leaf]
    try:
        module = copy.deepcopy(module, {id(x): x.detach().clone() for x in kept})
    except Exception as error:
        raise InputError(
            f"cannot copy {type(module).__name__} ({_summary(error)}). Pass only the network, without open files, "
            "locks or envs among its attributes."
        ) from error
    module.cpu().eval()
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters()):
        module.float()
    # A module that was frozen as a whole was only made ready for use. Single frozen weights are meant to stay.
    if not any(weight.requires_grad for weight in module.parameters()):
        for weight in module.parameters():
            weight.requires_grad_(weight.is_floating_point())
    return module


def _with_input_type(trial: _Trial) -> _Trial:
    """Observations go in as the space has them or, if the module cannot take those, as floats like its weights."""
    is_double = any(weight.dtype == torch.float64 for weight in trial.module.parameters())
    errors = []
    for candidate in (trial, replace(trial, input_type="float64" if is_double else "float32")):
        try:
            candidate.run(candidate.batch_of(2))
            return candidate
        except Exception as error:
            errors.append(error)
    raise _cannot_run(trial, 2, errors[-1]) from errors[-1]


def _cannot_run(trial: _Trial, rows: int, error: Exception) -> InputError:
    return InputError(
        f"{trial.label} fails on a batch of {rows} from {format_space(trial.space)} ({_summary(error)}). Its forward "
        "must take one argument: a tensor whose first axis is the rows, or a dict or tuple of them. Discrete parts "
        "arrive as whole numbers, not one-hot."
    )


def _check_output(trial: _Trial, space: Space, rows: int) -> None:
    try:
        output = trial.run(trial.batch_of(rows))
    except Exception as error:
        raise _cannot_run(trial, rows, error) from error
    sizes = categories(space)
    shape = (sum(sizes),) if sizes else space.shape or ()
    meaning = "a logit for each choice" if sizes else "the action as the env receives it"
    expected = f"{format_space(space)} needs one float tensor of shape {(rows, *shape)}: {meaning}"
    if not isinstance(output, torch.Tensor):
        raise InputError(f"{trial.label} returns a {type(output).__name__}, but {expected}. Wrap it to return that.")
    row = tuple(output.shape[1:])
    row_fits = row == shape if sizes else fits_shape(row, shape)
    if output.shape[:1] != (rows,) or not row_fits or not output.is_floating_point():
        raise InputError(
            f"{trial.label} returns {output.dtype} of shape {tuple(output.shape)} for a batch of {rows}, but "
            f"{expected}. Change its last layer, or pass the space that it was made for."
        )


def _are_close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    scale = max(float(expected.nan_to_num(0, 0, 0).abs().max()), 1)
    return torch.allclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def _check_rows_are_independent(trial: _Trial) -> None:
    """Tables are cut into batches of any size, in any order, so a row must have one answer."""
    rows = _CHECKED_ROWS[-1]
    together = trial.run(trial.batch_of(rows)).clone()
    if not _are_close(trial.run(trial.batch_of(rows)), together, 1e-6):
        raise UnsupportedError(
            f"{trial.label} gave two answers for one input in eval mode, so it draws random numbers or keeps state. "
            "Return the logits or the mean action; 'sampled_action' draws from logits."
        )
    last_two = trial.run({name: x[-2:] for name, x in trial.batch_of(rows).items()})
    if not _are_close(last_two, together[-2:], 1e-3):
        raise UnsupportedError(
            f"{trial.label}'s answer for a row depends on the other rows of its batch. Normalise with stored "
            "statistics, and check each `dim` and `batch_first`."
        )


def _as_data(policy: Description, trial: _Trial) -> Description:
    recording = record(trial.module, trial.run, trial.batch_of)
    trainable = [name for name, x in recording.weights.items() if isinstance(x, torch.nn.Parameter) and x.requires_grad]
    content = {"calls": recording.calls, "output": recording.output, "parameters": trainable}
    policy = replace(
        policy,
        network=Part(TORCH_MODULE, policy.network.settings | content),
        weights={name: x.detach().numpy().copy() for name, x in recording.weights.items()},
    )
    replayed = replace(trial, module=build_network(policy).module)
    for rows in _CHECKED_ROWS:
        if not _are_close(replayed.run(trial.batch_of(rows)), trial.run(trial.batch_of(rows)), 1e-5):
            raise NotRecordable(f"it computes a batch of {rows} in another way than those of 2 and 3")
    return policy


def _as_code(policy: Description, trial: _Trial, reason: str) -> Description:
    module = trial.module
    classes = [type(part) for part in module.modules()]
    own_class = next((cls for cls in classes if not cls.__module__.startswith("torch.")), classes[0])
    code = UserCode(trial.label, _digest(module, classes), cls=own_class, state=module)
    settings = policy.network.settings | {"why_not_data": reason}
    weights = {name: x.numpy().copy() for name, x in module.state_dict().items() if isinstance(x, torch.Tensor)}
    return replace(policy, network=Part(TORCH_MODULE, settings, code), weights=weights)


def _digest(module: torch.nn.Module, classes: list[type]) -> str:
    """Of what decides a module's answers besides its weights: its source, its layers and their plain attributes."""
    digest = hashlib.sha256(user_files.source_of(*classes) + repr(module).encode())
    for part in module.modules():
        for name, value in [*vars(part).items(), *part.named_buffers(recurse=False)]:
            if isinstance(value, torch.Tensor):
                value = value.detach().numpy()
            if isinstance(value, np.ndarray):
                digest.update(name.encode() + value.tobytes())
            elif isinstance(value, FunctionType) and not value.__closure__:  # Its repr differs in each process.
                code = value.__code__
                digest.update(code.co_code + repr((code.co_consts, code.co_names, value.__defaults__)).encode())
            elif not name.startswith("_"):
                digest.update(f"{name}={value!r}".encode())
    return digest.hexdigest()
