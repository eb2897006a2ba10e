"""`harden`: RobOT's loop of generating, selecting, retraining and attacking afresh."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kerascov._src.core.context import Cost, RunContext, completed
from kerascov._src.core.errors import NotFinite, one_of, real_number, warn, whole_number
from kerascov._src.core.identity import as_json, checksum, described
from kerascov._src.core.storage import PathLike
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.measure.deepsec import defence
from kerascov._src.problem import data as batching
from kerascov._src.problem.checks import keras_model, refuse_black_box
from kerascov._src.problem.clone import copy_of
from kerascov._src.problem.identity import architecture, declaration_of, wrapper_settings
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import declare
from kerascov._src.problem.threats.base import ThreatModel, check_threat, is_averaged
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.certification.reading import check_provable
from kerascov._src.search.evaluation.cascade import Attacks, check_attacks
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.train.balance import ClassLift, accuracies_to_keep
from kerascov._src.train.cases import CaseGenerator, usual_seeds
from kerascov._src.train.checkpoint import Checkpointer, stored_at
from kerascov._src.train.history import Hardened
from kerascov._src.train.preparation import Prepared, batch_norms, frozen, prepared, safe_fine_tuning
from kerascov._src.train.retraining import Retrainer, RoundDataset
from kerascov._src.train.rounds import (
    RoundEvaluator,
    RoundLog,
    RoundsAsEpochs,
    advice_after,
    inputs_to_attack,
    inputs_to_sweep,
    overlap,
    overlap_warnings,
    seen_and_unseen,
)

_PASSES_OVER_THE_DATA = 3
_EXAMPLES_PER_ROUND = (2_500, 150_000)
_LEAST_PASSES_PER_EXAMPLE = 5
_MAX_CLEAN_DROP, _MAX_CLASS_DROP = 0.15, 0.1
_LIFTED_SHARE = 0.2  # of a class's limit, so that the rest is left for what training inputs do not show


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
    seeds: int | None = None,
    cases: int = 500,
    max_clean_drop: float = 0.15,
    max_class_drop: float | None = None,
    class_weight: Mapping[int, float] | str | None = None,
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

    Each round generates failing cases from training inputs, selects some, retrains, and attacks the result afresh on
    the validation data. This is the loop of RobOT (Wang et al.).

    Args:
        data: The training data, as `(x, y)`, `(x, y, sample_weights)` or a batched dataset. Data of over a gigabyte is
            streamed.
        validation_data: `(x, y)` or a batched dataset that shares no input with `data`. It is cut to a gigabyte.
        target: Stop once robust accuracy on the validation data reaches this.
        generator: The attacks or fuzzers that make the cases; by default RobOT's FGSM and PGD.
        selector: How cases are chosen: "be_st", "km_st", "deep_gini" or "random", as in `kc.selection`. Or a function
            `f(model, pool, n)` that gives indices into a pool, which has `x`, `y` and `x0`.
        clipped: Whether "be_st" and "km_st" rank by the clipped scores of RobOT's experiments; see
            `kc.selection.select`.
        retraining: "adversarial" trains on the cases and on fresh PGD examples in every batch. "append" is the paper's:
            cases join the training data, which raises static accuracy but hardly robust accuracy. "certified" trains on
            interval bounds, needs no cases, and chooses the round that they prove most of.
        rounds: The most rounds to run.
        updates: Batches per round; by default three passes over the data, within 2,500 to 150,000 examples.
        seeds: How many training inputs each round generates from. By default 1,000, or fewer if they would cost over a
            tenth of a round of adversarial retraining.
        cases: The most cases to select in each round.
        max_clean_drop: The clean accuracy that may be lost, as a share of all inputs.
        max_class_drop: The clean accuracy that any class may lose, as a share of its inputs. Only a loss that is beyond
            doubt counts. By default it is 0.1, or `max_clean_drop` if that has been raised.
        class_weight: As for `fit`, or "balanced". With neither this nor sample weights, the classes weigh what they
            seem to have weighed when the model was trained.
        max_passes: A budget in forward plus backward passes.
        attacks: What judges each round, as for `kc.evaluate`.
        optimizer: By default Adam, with a warm-up and a cosine decay over all rounds, at a rate that a short trial
            finds safe for the model.
        callbacks: Keras callbacks for `fit`, which runs one epoch per round.
        checkpoint: A file written after each round. The same call resumes from it.
        batch_size: That of training. The attacks and measurements choose their own.

    Returns:
        A `Hardened`, whose `model` is the copy, which keeps a classifier's threshold. The given model is not changed.

    Example:
        ```python
        hardened = kc.harden(model, (x_train, y_train), (x_val, y_val), threat, rounds=1)
        print(hardened.to_frame()[["clean_accuracy", "robust_accuracy"]])
        hardened.model.save("hardened.keras")
        ```
    """
    run, threat, attacks = RunContext(time_limit, seed, verbose), check_threat(threat), check_attacks(attacks)
    attacked = one_of("retraining", retraining, ("adversarial", "append", "certified")) != "append"
    if certified := retraining == "certified":
        check_provable(model, threat, "Certified retraining")
    target = math.inf if target is None else real_number("target", target, 0, 1)
    max_clean_drop = real_number("max_clean_drop", max_clean_drop, 0, 1)
    if max_class_drop is None:  # a class's limit must not undo what the caller allows
        max_class_drop = max_clean_drop if max_clean_drop > _MAX_CLEAN_DROP else _MAX_CLASS_DROP
    max_class_drop = real_number("max_class_drop", max_class_drop, 0, 1)
    rounds, batch_size = whole_number("rounds", rounds), whole_number("batch_size", batch_size)
    passes = math.inf if max_passes is None else whole_number("max_passes", max_passes)
    refuse_black_box(model, "harden", "weights")
    given = prepared(model, data, validation_data, threat, class_weight, run)
    train, validation, objective = given.train, given.validation, given.problem.objective
    if updates is None:
        updates = math.ceil(np.clip(_PASSES_OVER_THE_DATA * given.total, *_EXAMPLES_PER_ROUND) / batch_size)
    batches = RoundDataset(given.rows, whole_number("updates", updates), batch_size, retraining, run.seed)
    stored = stored_at(checkpoint)
    if seeds is None:
        seeds = stored.seeds if stored else usual_seeds(updates * batch_size if attacked else math.inf)
    cases_of = CaseGenerator(train, threat, generator, selector, seeds, cases, run, clipped, given.rows.weights)
    copy = copy_of(model, batching.few(validation.x))
    declare(keras_model(copy), declaration_of(model))
    working = Problem(copy, train.x, None, threat)
    working.learn_from(given.problem)
    most = inputs_to_attack(updates * batch_size)
    verify = RoundEvaluator(working, train.x, validation, attacks, most, max_class_drop, run, certified)
    tuning = stored.fine_tuning if stored else None
    if not stored and attacked and optimizer is None:
        planned = min(rounds * updates, passes / batch_size / _LEAST_PASSES_PER_EXAMPLE)
        tuning = safe_fine_tuning(working, given, planned, batch_size, run)
    lift = None
    if attacked and objective.classes and max_class_drop < 1:
        to_keep = accuracies_to_keep(given.learnt, (verify.right, validation.y), objective.classes)
        lift = ClassLift(to_keep, train.y, _LIFTED_SHARE * max_class_drop, rounds * updates)
    held_still = contextlib.ExitStack()
    held_still.enter_context(frozen(batch_norms(working.model) if tuning and tuning.frozen_batch_norm else []))
    trainer = Retrainer(
        working.spec, threat, batches, rounds, optimizer, run.seed, tuning and tuning.learning_rate, lift
    )

    shared = overlap(train.x, validation.x)
    warnings = [*overlap_warnings(shared, validation.size), *trainer.doubts]
    for message in warnings:
        warn(message)
    limits = target, max_clean_drop, max_class_drop, rounds, passes
    log = RoundLog(run, *limits, trainer.update_cost, is_averaged(threat), objective.better)
    call = checkpoint and _identity(model, given, cases_of, trainer, log, retraining, attacks)
    saved = Checkpointer(checkpoint, call or {}, trainer, log, tuning)
    if stored:
        saved.resume(stored, verify)
    else:
        log.add(verify(), trainer.model.get_weights())
        saved.save()
    swept = inputs_to_sweep(threat, run, log.max_passes) * (not objective.overlays_input)  # some kinds move pixels
    if before := completed(seen_and_unseen(given.problem, validation, swept, run)):
        log.closing = before.cost

    @contextlib.contextmanager
    def one_round(number: int) -> Iterator[None]:
        pool = None if certified else cases_of.generate(working, number)
        chosen: Any = None if pool is None else cases_of.select(working, pool, number)
        batches.start_round(number, chosen)
        yield  # fit retrains for one epoch
        try:
            log.add(verify(), trainer.model.get_weights(), *([] if pool is None else [len(pool.y), len(chosen[1])]))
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
    held_still.close()
    after = seen_and_unseen(working, validation, swept, run) if log.best_round else before
    doubts = [*log.warnings, *advice_after(log, stop_reason, optimizer is not None)]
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
        defence=defence(model, working.spec, validation.x, validation.y) if objective.classes else None,
        overlap=shared,
        warnings=warnings + doubts,
        cost=run.cost + Cost(2 * validation.size),
        before=before,
        after=after,
        metrics=log.best.metrics,
        certified_accuracy=log.best.certified_accuracy,
        **(tuning._asdict() if tuning else {}),
        class_weight=None if given.class_weights is None else dict(enumerate(given.class_weights.tolist())),
    )


def _identity(
    model: Any,
    given: Prepared,
    cases: CaseGenerator,
    trainer: Retrainer,
    log: RoundLog,
    retraining: str,
    attacks: Attacks,
) -> dict[str, Any]:
    """What must be equal in a call that resumes. The names and forms are those of stored checkpoints."""
    batches, selector = trainer.batches, getattr(cases.selector, "func", cases.selector)
    sizes, validation = (len(batches), batches.size, cases.seeds, cases.cases), given.validation
    recipe = [retraining, *sizes, getattr(selector, "__name__", as_json(selector)), log.run.seed, trainer.attack_steps]
    return {
        "model": checksum(keras_model(model).get_weights()),
        "architecture": architecture(model, validation.x),
        "data": checksum((*batches.train, validation.x, validation.y)),
        "threat": trainer.threat.identity(),
        "classifier": wrapper_settings(model),
        "generator": [[type(one).__name__, described(one, (Criterion,))] for one in cases.methods],
        "optimizer": type(trainer.optimizer).__name__,
        "max_clean_drop": log.max_clean_drop,
        "max_class_drop": log.max_class_drop,
        "weights": checksum(given.stated_weights),
        "recipe": [*recipe, "clipped"] if cases.clipped else recipe,
        "attacks": repr(attacks),
    }
