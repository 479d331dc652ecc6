"""A space from the text of a flag, such as `Box(-1, 1, (3,))`. The text is parsed and never run."""

from __future__ import annotations

import ast
import math
from typing import Any

_SPACES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
_TYPES = ("float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")


def parse_space(text: str) -> object:
    return _value(ast.parse(text.strip(), mode="eval").body)


def _value(node: ast.expr | None) -> Any:
    from gymnasium import spaces

    match node:
        case ast.Call(func=ast.Name(id=name)) if name in _SPACES:
            options = {str(option.arg): _value(option.value) for option in node.keywords}
            return getattr(spaces, name)(*map(_value, node.args), **options)
        case ast.Name(id="inf"):
            return math.inf
        case ast.Name(id=name) if name in _TYPES:
            return name
        case ast.UnaryOp(op=ast.USub()):
            return -_value(node.operand)
        case ast.Tuple():
            return tuple(map(_value, node.elts))
        case ast.List():
            return _list([_value(part) for part in node.elts])
        case ast.Dict():
            return {_value(key): _value(part) for key, part in zip(node.keys, node.values)}
        case ast.Constant():
            return node.value
    raise ValueError(f"only {', '.join(_SPACES)}, numbers and types may be named")


def _list(parts: list[object]) -> object:
    """Numbers become an array, which is what Box takes as its bounds."""
    import numpy as np

    if not all(isinstance(part, int | float | np.ndarray) for part in parts):
        return parts
    array = np.array(parts)
    return array.astype(np.float32) if array.dtype.kind == "f" else array
