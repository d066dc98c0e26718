"""Gathers the ranks' events into the tables of one run."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.data.batches import Array, length
from workbench.errors import RunError
from workbench.runner.accounting import Row, account, book
from workbench.runner.job import Job
from workbench.runner.messages import Message
from workbench.runner.preferences import Preferences

Events = dict[int, Message]


class Collector:
    def __init__(self, job: Job, one_clock: bool = True, on_step: Callable[[Row], None] | None = None) -> None:
        self.job, self.one_clock, self.on_step = job, one_clock, on_step
        self.tables: dict[str, list[Row]] = collections.defaultdict(list)
        self.implementations: dict[str, str] = {}
        self.peak_memory: list[int] = []
        self.log = ""
        self.fingerprints: dict[str, dict[str, Array]] = {}  # "gradient 1" -> parameter -> summary
        self.scores: dict[str, Array] = {}  # from scoring or precomputing
        self.preferences = Preferences(job.schedule.examples, job.pairs, job.tokenizer, job.resolved.config.beta)
        self._queues = [collections.deque[Message]() for _ in range(job.resolved.config.ranks)]
        self._routing: dict[str, list[Array]] = collections.defaultdict(list)

    def feed(self, rank: int, event: Message) -> None:
        """All ranks send the same kinds of event in the same order. Each is handled once all have sent it."""
        self._queues[rank].append(event)
        if all(self._queues):
            getattr(self, f"_{event.kind}")(dict(enumerate(queue.popleft() for queue in self._queues)))

    def arrays(self) -> dict[str, Array]:
        """Fingerprints as rows in the order of their names, and the routing tables."""
        found = {name: np.concatenate(parts) for name, parts in self._routing.items()}
        summaries = {name: np.stack([rows[key] for key in sorted(rows)]) for name, rows in self.fingerprints.items()}
        if "weights 1" in summaries and "weights 2" in summaries:
            summaries["update"] = summaries["weights 2"] - summaries["weights 1"]
        return found | {name: rows.astype(np.float32) for name, rows in summaries.items() if "weights" not in name}

    def _started(self, events: Events) -> None:
        self.implementations = events[0]["implementations"]

    def _done(self, events: Events) -> None:
        self.peak_memory = [event["peak_memory"] for event in events.values()]

    def _operators(self, events: Events) -> None:
        for rank, event in events.items():
            self.tables["operators"] += [
                {"rank": rank, "operator": name, "direction": direction, "seconds": seconds}
                for name, direction, seconds in event["seconds"]
            ]

    def _fingerprint(self, events: Events) -> None:
        total: dict[str, Any] = collections.defaultdict(float)
        for event in events.values():
            for name, part in event.arrays.items():
                total[name] += part
        self.fingerprints[events[0]["name"]] = dict(total)

    def _between(self, events: Events) -> None:
        first = events[0]
        ledger, calls = book(
            {rank: event["transfers"] for rank, event in events.items()}, first["step"], first["during"]
        )
        self.tables["ledger"] += ledger
        self.tables["calls"] += calls
        if first["during"] != "evaluation":
            self.scores |= first.arrays
            return
        held_out, scores = self.job.schedule.held_out, first.arrays
        means = self.preferences.add("held-out", first["step"], held_out, scores["policy"], scores["reference"])
        correct = np.concatenate([chosen for chosen, _ in self.preferences.responses(held_out, scores["correct"])])
        row = {"step": first["step"], "pairs": len(held_out), "loss": first["loss"], **means}
        self.tables["evaluation"].append(row | {"token_accuracy": float(correct.mean())})

    def _step(self, events: Events) -> None:
        number, timing = events[0]["step"], account(events, self.one_clock)
        indices = self.job.schedule.step(number)
        examples = [self.job.schedule.examples[i] for i in indices]
        owner = np.repeat(np.arange(len(examples)), [len(e.chosen) + len(e.rejected) for e in examples])
        policy, reference = np.zeros((2, len(owner)), np.float32)
        counts = collections.Counter[str]()
        for rank, event in events.items():
            counts.update(event["counts"])
            if event["pairs"]:
                own = np.isin(owner, event["pairs"])
                policy[own], reference[own] = event.arrays["policy"][own], event.arrays["reference"][own]
            if (ties := event.arrays.get("ties")) is not None:
                self._routing["ties"].append(np.insert(ties, 0, event["parity"], axis=1))
            if (routing := event.arrays.get("routing")) is not None:
                where = np.broadcast_to([number, rank], (len(routing), 2))
                self._routing["routing"].append(np.hstack([where, routing[:, :1], routing[:, 2:]]).astype(np.int32))

        balance = sum(event["balance_loss"] for event in events.values())
        row = {
            "step": number,
            "loss": sum(event["loss"] for event in events.values()) + balance,
            "grad_norm": events[0]["grad_norm"],
            "seconds": timing.seconds,
            "tokens": sum(map(length, examples)),
            "warm_up": not self.tables["steps"],
            "learning_rate": events[0]["learning_rate"],
            "balance_loss": balance,
            **{name: counts[name] for name in ("copies", "dropped", "padding")},
            **self.preferences.add("train", number, indices, policy, reference),
        }
        self.tables["steps"].append(row)
        self.tables["phases"] += timing.phases
        self.tables["ledger"] += timing.ledger
        self.tables["calls"] += timing.calls
        self.tables["timeline"] = [span | {"step": number} for span in timing.timeline]
        if self.on_step:
            self.on_step(row)
        for name, value in (("loss", row["loss"]), ("gradient norm", row["grad_norm"])):
            if not math.isfinite(value):
                raise RunError(f"the {name} is {value} at step {number}; try a lower learning_rate")
