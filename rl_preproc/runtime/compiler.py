"""Turn a `Graph` into a `Program`: trace it to ONNX, check the trace, and size its batches."""

from __future__ import annotations

import contextlib
import io
import warnings
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch

from rl_preproc.errors import UnsupportedError
from rl_preproc.graph import names
from rl_preproc.graph.graph import Graph
from rl_preproc.graph.torch_modes import ExplicitCasts
from rl_preproc.graph.torch_state import default_torch_state
from rl_preproc.imports import paused_gc
from rl_preproc.runtime.onnx_runner import OnnxRunner
from rl_preproc.runtime.program import Input, Program, Runner
from rl_preproc.runtime.torch_runner import TorchRunner
from rl_preproc.spaces import Arrays, map_leaves, unbounded

_TOLERANCE = 1e-4
# Values in a tile's widest layer: a layer's input and output then stay in a core's cache.
_TILE_VALUES = 2**17


@paused_gc()
@default_torch_state()
def compile_program(graph: Graph, outputs: tuple[str, ...], device: str) -> Program:
    feed = graph.example(1, outputs, precise=True)
    result, cost, width = _measure(graph, feed, outputs)
    runner: Runner = TorchRunner(graph, (*outputs, names.FINITE), device)
    if device == "cpu":
        try:
            runner = OnnxRunner(to_onnx(graph, (*outputs, names.FINITE), precise=True))
        except UnsupportedError as error:
            if not graph.policy.user_code:
                warnings.warn(f"{error} It runs in torch instead, which is slower.", stacklevel=5)
    nested = {
        "action": graph.policy.action_space,
        "sampled_action": graph.policy.action_space,
        "processed_obs": map_leaves(graph.processed_space, lambda part: unbounded(part.shape)),
    }
    return Program(
        runner=runner,
        observation_space=graph.policy.observation_space,
        action_space=graph.policy.action_space,
        unsquashed=graph.actions.unsquashed(),
        inputs={name: Input(x.shape[1:], x.dtype) for name, x in feed.items()},
        outputs={name: nested[name] if name in nested else unbounded(result[name].shape[1:]) for name in outputs},
        initial_state={key: x for key, x in graph.initial_state.items() if names.STATE_OUT + key in result},
        tile=runner.tile_rows(int(np.clip(_TILE_VALUES // width, 16, 4096)), width),
        cost=cost + 2000 + 20 * width,
    )


def compile_for_one_episode(graph: Graph, outputs: tuple[str, ...]) -> Runner | None:
    """A runner whose rows are successive steps, where the policy allows one."""
    with contextlib.suppress(UnsupportedError):
        if episode := graph.for_one_episode():
            return OnnxRunner(to_onnx(episode, (*outputs, names.FINITE), precise=True))
    return None


def _measure(graph: Graph, row: Arrays, outputs: tuple[str, ...]) -> tuple[Arrays, int, int]:
    """One row's result, its multiplications, and the widest layer that it passes through."""
    cost = graph.network.multiplications
    width = max(graph.network.width, *(x.size for x in row.values()))

    def note(layer: Any, args: object, result: torch.Tensor) -> None:
        nonlocal cost, width
        if isinstance(layer, torch.nn.RNNBase):
            cost += sum(weight.numel() for weight in layer.parameters())
            width = max(width, 2 * layer.hidden_size)  # Its two states.
        else:
            cost += layer.weight[0].numel() * result.numel()
            width = max(width, result.numel())

    kinds = (torch.nn.Linear, torch.nn.Conv2d, torch.nn.RNNBase)
    hooks = [layer.register_forward_hook(note) for layer in graph.modules() if isinstance(layer, kinds)]
    try:
        return graph.compute(row, outputs), cost, width
    finally:
        for hook in hooks:
            hook.remove()


class _Positional(torch.nn.Module):
    def __init__(self, graph: Graph, inputs: list[str], outputs: tuple[str, ...], casts: bool) -> None:
        super().__init__()
        self.graph, self.inputs, self.outputs, self.casts = graph, inputs, outputs, casts

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with ExplicitCasts() if self.casts else contextlib.nullcontext():
            found = self.graph(dict(zip(self.inputs, tensors)), self.outputs)
        # The copies give each output a node of its own, even one that equals an input or another output.
        return tuple(x.clone() for x in found.values())


@default_torch_state()
def to_onnx(graph: Graph, outputs: tuple[str, ...], precise: bool = False) -> bytes:
    """The graph as an ONNX model that has matched it at several batch sizes."""
    policy = graph.policy
    for part in (*policy.observation_steps, *policy.action_steps):
        if part.code:
            raise UnsupportedError(f"the connector {part.name} is Python code, which cannot be compiled.")
    try:
        feed = graph.example(3, outputs, precise)
        model = _trace(graph, feed, outputs)
        try:
            _check(model, graph, outputs, precise)
        except Exception:
            if not policy.network.code:
                raise
            # The casts hide where a branch was taken, so they come only after a trace that found none.
            model = _trace(graph, feed, outputs, casts=True)
            _check(model, graph, outputs, precise)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        label = policy.network.code.label if policy.network.code else policy.network.name
        raise UnsupportedError(f"{label} cannot be compiled to ONNX: {reason}.") from error
    return model


def _check(model: bytes, graph: Graph, outputs: tuple[str, ...], precise: bool) -> None:
    runner = OnnxRunner(model)
    for rows in (1, 2, 17):
        feed = graph.example(rows, outputs, precise)
        found = runner(feed)
        for name, expected in graph.compute(feed, outputs).items():
            same_shape = found[name].shape == expected.shape
            if not same_shape or not np.allclose(found[name], expected, _TOLERANCE, _TOLERANCE):
                raise ValueError(f"{name} differs from the RLModule's")


def _trace(graph: Graph, feed: Arrays, outputs: tuple[str, ...], casts: bool = False) -> bytes:
    example = graph.compute(feed, outputs)
    inputs, results, buffer = list(feed), list(example), io.BytesIO()
    fixed = (names.STATE_IN, names.STATE_OUT) if graph.along_time else ()
    # On a failure the exporter logs its whole graph to stdout, where a command may be printing JSON.
    without_log = mock.patch.object(torch._C, "_jit_onnx_log", create=True)
    with warnings.catch_warnings(), torch.no_grad(), without_log:
        warnings.simplefilter("ignore")
        if graph.policy.network.code and not casts:
            # A trace keeps only the branch that it took, and a check on random rows may never take the other.
            # RLlib's old models branch only on widths.
            others = r"(?!torch\.|ray\.rllib\.models\.|rl_preproc\.graph\.views$)"
            warnings.filterwarnings("error", category=torch.jit.TracerWarning, module=others)
        # The tracer takes a tenth of a second where the dynamo exporter takes several.
        torch.onnx.export(
            _Positional(graph, inputs, outputs, casts).eval(),
            tuple(torch.tensor(x) for x in feed.values()),
            buffer,  # type: ignore[arg-type]
            input_names=inputs,
            output_names=results,
            dynamic_axes={name: {0: "rows"} for name in inputs + results if not name.startswith(fixed)},
            opset_version=17,
            dynamo=False,
        )
    return _with_fixed_widths(buffer.getvalue(), example)


def _with_fixed_widths(content: bytes, example: Arrays) -> bytes:
    """The exporter leaves open every axis that it cannot infer, but only the first one varies."""
    model = onnx.load_from_string(content)
    for output in model.graph.output:
        axes = output.type.tensor_type.shape.dim
        del axes[1:]
        if not axes:
            axes.add().dim_param = "rows"
        for width in example[output.name].shape[1:]:
            axes.add().dim_value = width
    return model.SerializeToString()
