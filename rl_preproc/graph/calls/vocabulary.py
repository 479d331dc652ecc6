"""All that a stored list of calls may name. Each function only computes on tensors: none opens a file or runs code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import torch

# JSON's own values, or a dict with one of these keys:
#   "input": a leaf of the observation       "weight": a weight's name     "result": [call, which of its tensors]
#   "rows": [a, b], for a * batch size + b   "constant": one of CONSTANTS  "device": the observation's
#   "tuple": its items                       "slice": [start, stop, step]
Argument = Any
Function = Callable[..., Any]


class Call(TypedDict):
    function: str
    args: list[Argument]
    kwargs: dict[str, Argument]


_ELEMENTWISE = """
    abs absolute acos acosh add addcdiv addcmul arccos arcsin arctan arctan2 arctanh asin asinh atan atan2 atanh
    bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max clamp_min clip copysign cos cosh deg2rad div
    divide eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac ge greater greater_equal gt
    heaviside hypot isfinite isinf isnan le lerp less less_equal log log10 log1p log2 logaddexp logical_and logical_not
    logical_or logical_xor logit lt maximum minimum mul multiply nan_to_num ne neg negative not_equal pow rad2deg
    reciprocal remainder round rsqrt rsub sgn sign sin sinh sqrt square sub subtract tan true_divide trunc where xlogy
"""
_REDUCTIONS = """
    all amax amin any argmax argmin argsort bucketize count_nonzero cummax cummin cumprod cumsum diff logsumexp max mean
    median min nanmean nansum norm prod searchsorted sort std std_mean sum topk var var_mean vector_norm
"""
_PRODUCTS = "addmm baddbmm bmm cdist cross dot einsum inner matmul mm mv outer tensordot"
_ARRANGING = """
    atleast_1d atleast_2d broadcast_tensors broadcast_to cat chunk clone column_stack concat concatenate contiguous copy
    detach diag diag_embed diagonal dstack expand expand_as fill flatten flip gather hstack index_add index_copy
    index_fill index_select masked_fill meshgrid moveaxis movedim narrow permute repeat repeat_interleave reshape
    reshape_as roll rot90 scatter scatter_add select split squeeze stack swapaxes t take_along_dim tile transpose tril
    triu unbind unflatten unfold unsqueeze view view_as vstack zero
"""
_TYPES = "as_tensor bool byte char double float half int long short to type type_as"
_CREATING = "full_like new_full new_ones new_tensor new_zeros ones_like zeros_like"
_FROM_NOTHING = "arange eye full linspace logspace ones zeros"
_LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d alpha_dropout
    avg_pool1d avg_pool2d avg_pool3d batch_norm bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    cosine_similarity dropout dropout1d dropout2d dropout3d embedding group_norm gru gru_cell instance_norm interpolate
    layer_norm linear local_response_norm lstm lstm_cell max_pool1d max_pool2d max_pool3d multi_head_attention_forward
    normalize one_hot pad pixel_shuffle pixel_unshuffle rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
    scaled_dot_product_attention _weight_norm
"""
_ACTIVATIONS = """
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_softmax logsigmoid mish prelu relu relu6
    selu sigmoid silu softmax softmin softplus softshrink softsign tanh tanhshrink threshold
"""
_OPERATORS = """
    abs add and eq floordiv ge getitem gt iadd iand idiv ifloordiv imod imul invert ior ipow isub itruediv le lt matmul
    mod mul ne neg or pow radd rand rdiv rfloordiv rmatmul rmod rmul ror rpow rsub rtruediv setitem sub truediv xor
"""
_DTYPES = "bool uint8 int8 int16 int32 int64 float16 float32 float64"
_LAYOUTS = "strided contiguous_format channels_last preserve_format"
_OWNERS = {"torch": torch, "Tensor": torch.Tensor, "functional": torch.nn.functional, "linalg": torch.linalg}


def _functions() -> Iterator[tuple[str, Function]]:
    groups = (_ELEMENTWISE, _REDUCTIONS, _PRODUCTS, _ARRANGING, _TYPES, _CREATING, _FROM_NOTHING, _LAYERS, _ACTIVATIONS)
    for word in " ".join(groups).split():
        for name in (word, f"{word}_"):  # The second works in place.
            for prefix, owner in _OWNERS.items():
                if callable(function := getattr(owner, name, None)):
                    yield f"{prefix}.{name}", function
    for word in _OPERATORS.split():
        if function := getattr(torch.Tensor, f"__{word}__", None):
            yield f"Tensor.__{word}__", function
    for name in ("T", "mT", "data"):
        yield f"Tensor.{name}", getattr(torch.Tensor, name).__get__


FUNCTIONS: dict[str, Function] = dict(_functions())
# These have no tensor to tell them the device.
NEED_A_DEVICE = frozenset(f"torch.{name}" for name in _FROM_NOTHING.split())
CONSTANTS: dict[str, object] = {
    **{f"torch.{name}": getattr(torch, name) for name in f"{_DTYPES} {_LAYOUTS}".split()},
    **{kind.__name__: kind for kind in (bool, int, float)},
    "...": ...,
}


def tensors_in(value: object) -> list[torch.Tensor]:
    """The tensors among a call's arguments or in its result, in order."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, slice):
        value = [value.start, value.stop, value.step]
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def references(argument: Argument, kind: str) -> Iterator[dict[str, Any]]:
    """The dicts within a stored argument that refer to a "weight" or to a "result"."""
    if isinstance(argument, dict) and kind in argument:
        yield argument
    elif isinstance(argument, dict | list):
        for part in argument.values() if isinstance(argument, dict) else argument:
            yield from references(part, kind)


def arguments_of(call: Call) -> list[Argument]:
    return [*call["args"], *call["kwargs"].values()]
