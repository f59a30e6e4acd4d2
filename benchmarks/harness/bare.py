"""An op's kernel launched straight through the driver, with no checks and no look-up."""

from __future__ import annotations

import importlib
import importlib.util
from unittest import mock

import torch

from benchmarks.harness.case import Calls, Case, Inputs, Unsupported

NAME = "bare launch"


def bind(case: Case, inputs: Inputs) -> Calls:
    """`allocating` is for graphs, so it follows the current stream; it allocates nothing."""
    from fastkern.runtime import driver, torch_compat
    from fastkern.runtime.launcher import PythonLauncher, Routes
    from fastkern.runtime.op import Op

    if not importlib.util.find_spec(f"fastkern.{case.family}"):
        raise Unsupported
    definitions = vars(importlib.import_module(f"fastkern.{case.family}.ops")).values()
    op = next((each for each in definitions if isinstance(each, Op) and each.name == case.op), None)
    if op is None or not op.takes_out or len(inputs) != len(op.parameters):
        raise Unsupported
    shape, dtype, device = op.check(*inputs)
    out = torch.empty(shape, dtype=dtype, device=device)
    with (
        mock.patch.object(op, "launcher", PythonLauncher(Routes(op, op), 1)),
        mock.patch.object(driver, "bind_launch", return_value=lambda: 0) as recorded,
    ):
        op.execute(out, *inputs)
    if recorded.call_count != 1:
        raise Unsupported
    configuration, stream, values = recorded.call_args.args

    def on_current_stream() -> torch.Tensor:
        current = torch_compat.current_stream(out.get_device())
        driver.check(NAME, driver.bind_launch(configuration, current, values)())
        return out

    return Calls(on_current_stream, driver.bind_launch(configuration, stream, values))
