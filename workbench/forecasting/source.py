"""The Python that makes a forecast again: its Config is not enough, without the hardware, lengths and routing."""

import contextlib
import os
from collections.abc import Sequence

from workbench.catalog.dispatchers import DISPATCHERS
from workbench.config import Config
from workbench.errors import InputError
from workbench.files import data_dir, digest
from workbench.forecasting.hardware import Hardware, HardwareLike, load_hardware
from workbench.forecasting.routing import RoutingLike
from workbench.results.python_text import IMPORT, address_of, call, config_call, load_call
from workbench.results.run import RunRecord


def forecast_source(
    config: Config, *, hardware: HardwareLike, lengths: Sequence[int] | None = None, routing: RoutingLike = "uniform",
    plot: str | None = None,
) -> str:  # fmt: skip
    """A cell that leaves the forecast in `study` and saves nothing. It ends on `wb.plots.<plot>`, or on the table."""
    arguments = ["config", f"hardware={_name_of(hardware)!r}"]
    if lengths is not None:
        arguments.append(f"lengths={tuple(map(int, lengths))}")
    if isinstance(routing, RunRecord):
        arguments.append(f"routing={load_call(address_of(routing))}")
    elif routing != "uniform":
        arguments.append(f"routing={routing!r}")
    lines = [IMPORT]
    if DISPATCHERS[config.dispatch].user_code:
        lines.append(f"# The dispatcher {config.dispatch!r} is one that you registered.")
    lines += [
        f"config = {config_call(config.replace(output_dir=None).given())}",
        f"study = {call('wb.forecast', arguments)}",
        call(f"wb.plots.{plot}", arguments) if plot else "study.table()",
    ]
    return "\n".join(lines) + "\n"


def _name_of(hardware: HardwareLike) -> str:
    """What `load_hardware` finds it by. A profile that is only in memory is written to the user's data folder."""
    if not isinstance(hardware, Hardware):
        return os.fspath(hardware)
    with contextlib.suppress(InputError):
        if load_hardware(hardware.name) == hardware:
            return hardware.name
    return str(hardware.save(data_dir("given") / f"hardware-{digest(hardware.model_dump(mode='json'))}.json"))
