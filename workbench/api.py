"""The functions that a notebook calls."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from workbench import registry
from workbench.config import KERNELS, Config
from workbench.data.batches import Array
from workbench.errors import InputError, refuse, suggest
from workbench.results.run import Run
from workbench.results.study import Study
from workbench.runner.collector import Collector
from workbench.runner.experiment import Experiment, execute
from workbench.runner.job import Job
from workbench.runner.plan import Design, Plan, join_axes, make_plan

if TYPE_CHECKING:
    import pandas as pd

Function = TypeVar("Function", bound=Callable[..., Any])


@contextlib.contextmanager
def _progress_bar(shown: bool) -> Iterator[Callable[[Experiment, bool], None]]:
    from tqdm.auto import tqdm

    interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(disable=not (shown and interactive), unit="step", leave=False) as bar:

        def show(experiment: Experiment, _changed: bool) -> None:
            progress = experiment.progress
            bar.total = progress.total
            bar.set_description(f"round {progress.round}" if progress.round else progress.stage, refresh=False)
            bar.update(progress.done - bar.n)

        yield show


def _carry_out(plan: Plan, progress: bool, **options: bool) -> Study:
    with _progress_bar(progress) as show:
        return Experiment(plan, listener=show, **options).run()


def _one(config: Any) -> Config:
    if not isinstance(config, Config):
        raise InputError(f"expected one Config, got {type(config).__name__}; see wb.Config and wb.ablate")
    return config


def _untrained(config: Any) -> Config:
    if path := _one(config).resume_from_checkpoint:
        raise refuse("resume_from_checkpoint", path, "this runs `model` as it is; export the weights, and name them")
    return config


def run(config: Config | None = None, *, progress: bool = True) -> Run:
    """Trains one configuration, and saves the run. A failure is in the result's `status` and `error`."""
    return _carry_out(make_plan(Config() if config is None else _one(config)), progress, ablation=False)[0]


def ablate(
    base: Config | Sequence[Config] | None = None, vary: Mapping[str, Iterable[Any]] | None = None, *,
    design: Design = "grid", fresh: bool = False, progress: bool = True, **axes: Iterable[Any],
) -> Study:  # fmt: skip
    """Runs `base` with each axis's values, and compares the runs.

    Axes are keywords, or items of `vary` (which can take `"model_overrides.num_experts_per_tok"`).
    Finished runs in the study's folder are not run again, unless `fresh`.
    """
    plan = make_plan(Config() if base is None else base, join_axes(vary, axes), design)
    return _carry_out(plan, progress, fresh=fresh)


def score(config: Config) -> "pd.DataFrame":
    """Token counts and summed log-probabilities of each pair, in the data's order, under the untrained model.

    It takes a training Config as it is: the objective and the optimizer's settings play no part.
    """
    import pandas as pd

    if _untrained(config).trainer != "native":
        raise refuse("trainer", config.trainer, "scoring always runs the native decoder. Leave it out")
    job = Job(make_plan(config.replace(eval_data=None, eval_steps=None), trains=False).runs[0], each_pair_once=True)
    collector = Collector(job)
    execute(job, job.message("score"), collector)
    sums = collector.preferences.responses(job.schedule.order, collector.scores["policy"])
    return pd.DataFrame(
        {
            "prompt_tokens": len(example.prompt),
            "chosen_tokens": len(example.chosen),
            "rejected_tokens": len(example.rejected),
            "chosen_logp": chosen.sum(),
            "rejected_logp": rejected.sum(),
        }
        for example, (chosen, rejected) in zip(
            map(job.schedule.examples.__getitem__, job.schedule.order), sums, strict=True
        )
    )


def gradients(config: Config) -> dict[str, Array]:
    """Every parameter's whole gradient at the first updating step, before clipping, by global name."""
    short = _untrained(config).replace(
        max_steps=min(config.warmup_steps, 1) + 1, num_train_epochs=None, save_steps=None
    )
    job = Job(make_plan(short).runs[0])
    collector = Collector(job)
    execute(job, job.message("train", fingerprints={"gradient 1": "whole"}), collector)
    return collector.fingerprints["gradient 1"]


def register(
    kind: registry.Kind, function: Function | None = None, *, name: str | None = None,
    replaces: str | None = None, reads: Iterable[str] | None = None, reference: bool = True, coupled: bool = False,
) -> Any:  # fmt: skip
    """Adds a "loss", a "dispatcher" or a "kernel" written in a cell or a file. Also works as a decorator.

    `replaces` is the toggle that selects a kernel. `reads` lists the optional settings that a loss or
    dispatcher reads; by default, those that its source mentions. See docs/extending.md.
    """
    options = {"name": name, "replaces": replaces, "reads": reads, "reference": reference, "coupled": coupled}
    if not isinstance(kind, str):
        raise InputError('say what it is: @wb.register("loss"), "dispatcher" or "kernel"')
    if function is None:
        return lambda function: register(kind, function, **options)  # type: ignore[arg-type]
    if not inspect.isfunction(function):
        raise InputError(f"register takes a function, got {function!r}")
    if (kind != "kernel" and replaces) or (kind != "loss" and (coupled or not reference)):
        raise InputError("replaces= is for kernels, and reference= and coupled= are for losses")
    if kind == "kernel" and replaces not in KERNELS:
        raise InputError(f"a kernel needs replaces= to name its toggle. {suggest(str(replaces), KERNELS)}")
    if unknown := set(reads or ()) - Config.settings().keys():
        raise InputError(f"reads: {min(unknown)!r} is not a setting. {suggest(min(unknown), Config.settings())}")
    registry.add(
        kind, function, name or function.__name__, reads,
        reference=reference, coupled=coupled, replaces=KERNELS.get(replaces or ""),
    )  # fmt: skip
    return function
