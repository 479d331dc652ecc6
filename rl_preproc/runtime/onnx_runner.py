"""Runs a compiled policy with ONNX Runtime, without importing torch or RLlib."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING

from rl_preproc.runtime.threads import usable_cores
from rl_preproc.spaces import Arrays

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


class OnnxRunner:
    def __init__(self, model: bytes) -> None:
        self.model = model

    def __reduce__(self) -> tuple[type[OnnxRunner], tuple[bytes]]:
        return OnnxRunner, (self.model,)

    def lanes(self) -> int:
        return usable_cores()

    def tile_rows(self, cached: int, width: int) -> int:
        return cached

    @cached_property
    def _session(self) -> tuple[InferenceSession, list[str], list[str]]:
        import onnxruntime

        if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # It may have been imported before that was set.
            onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Whole tiles spread over threads better than single layers do.
        options.log_severity_level = 4
        session = onnxruntime.InferenceSession(self.model, options, providers=["CPUExecutionProvider"])
        return session, [x.name for x in session.get_inputs()], [x.name for x in session.get_outputs()]

    def __call__(self, feed: Arrays) -> Arrays:
        session, inputs, outputs = self._session
        if len(feed) != len(inputs):  # Tracing drops the inputs that no output depends on.
            feed = {name: feed[name] for name in inputs}
        return dict(zip(outputs, session.run(outputs, feed)))
