"""`harden`: RobOT's loop of generating, selecting, retraining and attacking afresh."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kerascov import metrics
from kerascov.attacks import Attack
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError, NotFinite, one_of, real_number, warn, whole_number
from kerascov.core.storage import PathLike
from kerascov.coverage import Criterion
from kerascov.evaluation.presets import Attacks, check_attacks
from kerascov.fuzzing import Fuzzer
from kerascov.models import data as batching
from kerascov.models.bound import BoundModel
from kerascov.models.checks import keras_model, refuse_black_box
from kerascov.models.clone import copy_of
from kerascov.models.frames import in_order_for
from kerascov.models.identity import architecture, wrapper_settings
from kerascov.runtime.context import RunContext, completed
from kerascov.runtime.identity import as_json, checksum, described
from kerascov.threats.base import ThreatModel, check_threat
from kerascov.threats.limits import free_features, mask_rows, seen_through
from kerascov.threats.lp import for_inputs, mask_by_input
from kerascov.threats.naming import is_averaged
from kerascov.training.cases import CaseGenerator, under
from kerascov.training.checkpoint import Checkpointer
from kerascov.training.history import Hardened, Round
from kerascov.training.retraining import Retrainer, RoundDataset
from kerascov.training.round_metrics import RoundEvaluator, inputs_to_sweep, overlap, seen_and_unseen
from kerascov.training.rounds import RoundLog, RoundsAsEpochs

_PASSES_OVER_THE_DATA = 3
_EXAMPLES_PER_ROUND = (2_500, 150_000)
_DIVERGED = (
    "Training diverged: the model gave NaN or infinity. The best round before that is returned. Lower the "
    "optimizer's learning rate."
)


def harden(
    model: Any,
    data: Any,
    validation_data: Any = None,
    threat: ThreatModel | None = None,
    target: float | None = None,
    *,
    generator: Attack | Fuzzer | Sequence[Attack | Fuzzer] | None = None,
    selector: str | Callable[[Any, Any, int], Any] = "be_st",
    clipped: bool = False,
    retraining: str = "adversarial",
    rounds: int = 4,
    updates: int | None = None,
    seeds: int = 1000,
    cases: int = 500,
    max_clean_drop: float = 0.15,
    time_limit: float | None = None,
    max_passes: int | None = None,
    attacks: Attacks = "quick",
    optimizer: Any = None,
    callbacks: Sequence[Any] = (),
    checkpoint: PathLike | None = None,
    batch_size: int = 50,
    seed: int = 0,
    verbose: bool = True,
) -> Hardened:
    """Make a more robust copy of a classifier, or of the model of a task. Ctrl-C returns the best so far.

    Each round generates failing cases from training inputs, selects some, retrains, and attacks the result
    afresh on the validation data.

    Args:
        data, validation_data: `(x, y)` or a batched dataset, apart from each other. Both are read into memory,
            without any sample weights.
        target: Stop once robust accuracy on the validation data reaches this.
        generator: Attacks or fuzzers; by default RobOT's FGSM and PGD.
        selector: "be_st", "km_st", "deep_gini", "random", or `f(model, pool, n)` giving indices into a pool
            that has `x`, `y` and `x0`.
        clipped: BE-ST and KM-ST rank by the clipped FOL of RobOT's experiments; see `kc.selection.select`.
        retraining: "adversarial" trains on the cases and on fresh PGD examples in every batch. "append" is
            the paper's: cases join the training data, which raises static accuracy but hardly robust accuracy.
        updates: Batches per round; by default three passes over the data, within 2,500 to 150,000 examples.
        seeds, cases: Per round, the training inputs to generate from, and the most cases to select.
        max_clean_drop: The clean accuracy that may be lost, as a share of all inputs.
        time_limit, max_passes: A budget in seconds, or in forward plus backward passes.
        attacks: What judges each round, as for `kc.evaluate`.
        optimizer: By default Adam, with a warm-up and a cosine decay over all rounds.
        callbacks: For `fit`, which runs one epoch per round.
        checkpoint: A file written after each round. The same call resumes from it.
        batch_size: Of training. The attacks and measurements choose their own.
    """
    run, threat, attacks = RunContext(time_limit, seed, verbose), check_threat(threat), check_attacks(attacks)
    attacked = one_of("retraining", retraining, ("adversarial", "append")) == "adversarial"
    limits = (
        math.inf if target is None else real_number("target", target, 0, 1),
        real_number("max_clean_drop", max_clean_drop, 0, 1),
        whole_number("rounds", rounds),
        math.inf if max_passes is None else whole_number("max_passes", max_passes),
    )
    refuse_black_box(model, "harden", "weights")
    model = seen_through(model, threat, data)
    (train, of_training), (validation, of_validation), mask = _checked_data(model, data, validation_data, threat)
    objective = BoundModel(model, train.x).objective
    cases_of = CaseGenerator(train, threat, of_training, generator, selector, seeds, cases, run, clipped)
    batch_size = whole_number("batch_size", batch_size)
    if updates is None:
        updates = math.ceil(np.clip(_PASSES_OVER_THE_DATA * train.size, *_EXAMPLES_PER_ROUND) / batch_size)
    batches = RoundDataset(train.x, train.y, whole_number("updates", updates), batch_size, attacked, run.seed, mask)

    working = copy_of(model, batching.few(validation.x))
    trainer = Retrainer(working, threat, batches, rounds, optimizer, run.seed)
    shared = overlap(train.x, validation.x)
    warnings = [*_overlapping(shared, validation.size), *trainer.doubts]
    for message in warnings:
        warn(message)
    judging = [under(one, threat, of_validation) for one in attacks] if isinstance(attacks, list) else attacks
    verify = RoundEvaluator(working, train.x, validation, of_validation, judging, run)
    log = RoundLog(run, *limits, trainer.update_cost, is_averaged(threat), objective.better)
    call = checkpoint and _identity(model, validation, cases_of, trainer, log, retraining, attacks)
    saved = Checkpointer(checkpoint, call or {}, trainer, log)
    if not saved.resume(lambda: verify(working)):
        log.add(verify(working), trainer.model.get_weights())
        saved.save()
    swept = inputs_to_sweep(threat, run, log.max_passes) * (not objective.overlays_input)  # some kinds move pixels
    if before := completed(seen_and_unseen(model, validation, of_validation, swept, run)):
        log.closing = before.cost

    @contextlib.contextmanager
    def one_round(number: int) -> Iterator[None]:
        pool = cases_of.generate(working, number)
        x, y = cases_of.select(working, pool, number)
        batches.start_round(number, (x, y))
        yield  # fit retrains for one epoch
        try:
            log.add(verify(working), trainer.model.get_weights(), generated=len(pool.y), selected=len(y))
        except NotFinite:
            log.cut = "diverged"
        if not log.cut:
            saved.save()

    if not log.stop_reason():
        done = len(log.history) - 1
        with run.interruptible(), run.progress("Hardening", (rounds - done) * len(batches)) as advance:
            every = [RoundsAsEpochs(one_round, log, advance), *callbacks]
            trainer.fit(batches, epochs=rounds, initial_epoch=done, shuffle=False, callbacks=every, verbose=0)
    stop_reason = run.stop_reason or log.stop_reason() or "callback"

    trainer.model.set_weights(log.best_weights)
    after = seen_and_unseen(working, validation, of_validation, swept, run) if log.best_round else before
    static_only = [] if log.averaged else _static_only(log.history)
    doubts = [*log.warnings, *static_only, *[_DIVERGED] * (stop_reason == "diverged")]
    for message in doubts:
        warn(message)
    return Hardened(
        model=trainer.model,
        clean_accuracy=log.best.clean_accuracy,
        robust_accuracy=log.best.robust_accuracy,
        best_round=log.best_round,
        stop_reason=stop_reason,
        history=tuple(log.history),
        threat=threat,
        defence=metrics.defence(model, working, validation.x, validation.y) if objective.classes else None,
        overlap=shared,
        warnings=warnings + doubts,
        cost=run.cost + Cost(2 * validation.size),
        before=before,
        after=after,
        metrics=log.best.metrics,
    )


def _checked_data(model: Any, train: Any, validation: Any, threat: ThreatModel) -> tuple[Any, Any, np.ndarray | None]:
    """(rows, their threat) for the training and the validation data, and the former's mask if it has a row each."""
    if validation is None:
        raise InputError(
            "harden needs validation_data=(x_val, y_val), apart from the training data, to judge rounds on."
        )
    (x, y), (x_val, y_val) = batching.unpack(train), batching.unpack(validation)
    x_val = x_val if threat.encoding else in_order_for(keras_model(model), x, x_val)
    parts = [batching.whole(model, x, y), batching.whole(model, x_val, y_val)]
    bound, checked = BoundModel(model, parts[0].x), []
    mask = mask_by_input(threat, bound.shape)
    spans = [slice(None)] * 2 if mask is None else mask_rows(len(mask), *(part.size for part in parts))
    for name, part, span in zip(("data", "validation_data"), parts, spans, strict=True):
        if part.y is None:
            raise InputError(f"{name} needs labels. Pass (x, y), or a dataset of such pairs.")
        own = for_inputs(threat, bound.shape, span)
        free_features(bound, own, part)
        checked.append((part._replace(y=bound.objective.labels(part.y)), own))
    return checked[0], checked[1], None if mask is None else mask[spans[0]]


def _identity(
    model: Any,
    validation: batching.Batch,
    cases: CaseGenerator,
    trainer: Retrainer,
    log: RoundLog,
    retraining: str,
    attacks: Attacks,
) -> dict[str, Any]:
    """What must be equal in a call that resumes. The names and forms are those of stored checkpoints."""
    batches, selector = trainer.batches, getattr(cases.selector, "func", cases.selector)
    sizes = len(batches), batches.size, cases.seeds, cases.cases
    return {
        "model": checksum(keras_model(model).get_weights()),
        "architecture": architecture(model, validation.x),
        "data": checksum((*batches.train, validation.x, validation.y)),
        "threat": trainer.threat.identity(),
        "classifier": wrapper_settings(model),
        "generator": [[type(one).__name__, described(one, (Criterion,))] for one in cases.methods],
        "optimizer": type(trainer.optimizer).__name__,
        "max_clean_drop": log.max_clean_drop,
        "recipe": [
            retraining,
            *sizes,
            getattr(selector, "__name__", as_json(selector)),
            log.run.seed,
            trainer.attack_steps,
            *["clipped"] * cases.clipped,
        ],
        "attacks": repr(attacks),
    }


def _overlapping(shared: int, inputs: int) -> list[str]:
    text = f"{shared} of the {inputs} validation inputs are in the training data too, so the figures are too high."
    return [f"{text} Keep the two apart."] * bool(shared)


def _static_only(history: list[Round]) -> list[str]:
    first, last = history[0], history[-1]
    static, robust = (
        last.static_accuracy - first.static_accuracy,
        last.robust_accuracy - first.robust_accuracy,
    )
    if static >= 0.1 and robust < 0.02 and last.static_accuracy > last.robust_accuracy:
        return [
            f"Static accuracy rose to {last.static_accuracy:.1%}, but robust accuracy is {last.robust_accuracy:.1%}, "
            f"from {first.robust_accuracy:.1%}: the model has learnt the old examples, and a fresh attack still breaks "
            "it. Use retraining='adversarial', with more updates if you already do."
        ]
    return []
