"""`harden`: RobOT's loop of generating, selecting, retraining and attacking afresh."""

import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerascov import metrics
from kerascov.attacks import Attack
from kerascov.core.cost import Cost
from kerascov.core.errors import InputError, NotFinite, one_of, real_number, warn, whole_number
from kerascov.core.storage import PathLike
from kerascov.coverage import Criterion
from kerascov.evaluation.cascade import Attacks, check_attacks
from kerascov.fuzzing import Fuzzer
from kerascov.models import data as batching
from kerascov.models.bound import BoundModel
from kerascov.models.checks import keras_model
from kerascov.models.clone import copy_of
from kerascov.runtime.identity import described, exact_repr, wrapper_settings
from kerascov.runtime.progress import progress
from kerascov.selection import select
from kerascov.selection.choosing import Cases
from kerascov.threats.ball import check_inputs
from kerascov.threats.limits import for_rows, mask_rows, real_features, without_padding
from kerascov.threats.lp import Threat, check_threat, for_inputs, mask_by_input
from kerascov.training.checkpoint import checksum
from kerascov.training.history import Hardened, Round
from kerascov.training.retraining import Retrainer, RoundDataset
from kerascov.training.round_metrics import RoundEvaluator, overlap, robot_cases, successes
from kerascov.training.rounds import CaseGenerator, Limits, Rounds

_SELECTORS = {
    "be_st": ("fol", "be_st"),
    "km_st": ("fol", "km_st"),
    "deep_gini": ("deep_gini", "top"),
    "random": ("deep_gini", "random"),
}
_CANDIDATES_PER_SEED = 20
_PASSES_OVER_THE_DATA = 3
_EXAMPLES_PER_ROUND = (2_500, 150_000)


def harden(
    model: Any,
    data: Any,
    validation_data: Any = None,
    threat: Threat | None = None,
    target: float | None = None,
    *,
    generator: Attack | Fuzzer | Sequence[Attack | Fuzzer] | None = None,
    selector: str | Callable[[Any, Any, int], Any] = "be_st",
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
    """Make a more robust copy of a classifier. Ctrl-C returns the best so far.

    Each round generates failing cases from training inputs, selects some, retrains, and attacks the result
    afresh on the validation data.

    Args:
        data, validation_data: `(x, y)` or a batched dataset, apart from each other. Both are read into memory,
            without any sample weights.
        target: Stop once robust accuracy on the validation data reaches this.
        generator: Attacks or fuzzers; by default RobOT's FGSM and PGD.
        selector: "be_st", "km_st", "deep_gini", "random", or `f(model, pool, n)` giving indices into a pool
            that has `x`, `y` and `x0`.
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
    threat, attacks, seed = check_threat(threat), check_attacks(attacks), whole_number("seed", seed, 0)
    attacked = one_of("retraining", retraining, ("adversarial", "append")) == "adversarial"
    limits = Limits(
        target=math.inf if target is None else real_number("target", target, 0, 1),
        max_clean_drop=real_number("max_clean_drop", max_clean_drop, 0, 1),
        rounds=whole_number("rounds", rounds),
        seconds=math.inf if time_limit is None else real_number("time_limit", time_limit, 0),
        passes=math.inf if max_passes is None else whole_number("max_passes", max_passes),
    )
    if validation_data is None:
        raise InputError(
            "harden needs validation_data=(x_val, y_val), apart from the training data, to judge rounds on."
        )
    train, validation = (
        _labelled(name, model, part, threat) for name, part in (("data", data), ("validation_data", validation_data))
    )
    of_training, of_validation, mask = _threats(model, threat, train, validation)
    if isinstance(attacks, list) and mask is not None:
        attacks = [_under(attack, threat, of_validation) for attack in attacks]
    generators, seeds, cases = _generators(generator), whole_number("seeds", seeds), whole_number("cases", cases, 0)
    supply = _supply(train, threat, of_training, generators, selector, seeds, cases, seed)
    batch_size = whole_number("batch_size", batch_size)
    if updates is None:
        updates = math.ceil(np.clip(_PASSES_OVER_THE_DATA * train.size, *_EXAMPLES_PER_ROUND) / batch_size)
    batches = RoundDataset(train.x, train.y, whole_number("updates", updates), batch_size, attacked, seed, mask)
    warnings = []
    if shared := overlap(train.x, validation.x):
        warnings.append(
            f"{shared} of the {validation.size} validation inputs are in the training data too, so the figures are "
            "too high. Keep the two apart."
        )

    working = copy_of(model, batching.take(validation.x, slice(8)))
    trainer = Retrainer(working, threat, seed=seed)
    trainer.case_rows = batches.case_rows
    trainer.compile(optimizer or (None if attacked else keras.optimizers.Adam()))
    trainer.optimizer.build(trainer.trainable_variables)
    trainer._bind(batches, None)
    warnings += trainer._doubts()
    for message in warnings:
        warn(message)
    batches.numbered = attacked and trainer._remember(
        train.size, limits.rounds * len(batches) * batch_size / train.size
    )
    rows, steps = batch_size + batches.case_rows, math.ceil(batch_size * trainer._mean_steps) if attacked else 0
    judge = RoundEvaluator(working, train.x, validation, of_validation, attacks, seed)
    loop = Rounds(working, batches, supply, judge, limits, Cost(2 * rows + steps, rows + steps))
    call = {
        "model": checksum(keras_model(model).get_weights()),
        "data": checksum((train.x, train.y, validation.x, validation.y)),
        "threat": exact_repr(threat),
        "classifier": wrapper_settings(model),
        "generator": [[type(one).__name__, described(one, (Criterion,))] for one in generators],
        "optimizer": type(trainer.optimizer).__name__,
        "max_clean_drop": limits.max_clean_drop,
        "recipe": [
            retraining,
            updates,
            batch_size,
            seeds,
            cases,
            getattr(selector, "__name__", selector),
            seed,
            trainer._mean_steps,
        ],
        "attacks": repr(attacks),
    }
    loop.begin(trainer, None if checkpoint is None else Path(checkpoint), call)
    stop_reason = loop.stop_reason() or _train(trainer, batches, loop, callbacks, limits.rounds, verbose)

    keras_model(working).set_weights(loop.best_weights)
    doubts = [*loop.warnings, *_static_only(loop.history)]
    if stop_reason == "diverged":
        doubts.append(
            "Training diverged: the model gave NaN or infinity. The best round before that is returned. Lower the "
            "optimizer's learning rate."
        )
    for message in doubts:
        warn(message)
    best = loop.history[loop.best_round]
    return Hardened(
        model=keras_model(working),
        clean_accuracy=best.clean_accuracy,
        robust_accuracy=best.robust_accuracy,
        best_round=best.round,
        stop_reason=stop_reason,
        history=tuple(loop.history),
        threat=threat,
        defence=metrics.defence(model, working, validation.x, validation.y),
        overlap=shared,
        warnings=warnings + doubts,
        cost=loop.cost + Cost(2 * validation.size),
    )


def _train(
    trainer: Retrainer, batches: RoundDataset, loop: Rounds, callbacks: Sequence[Any], rounds: int, verbose: bool
) -> str:
    done = len(loop.history) - 1
    try:
        with progress("Hardening", (rounds - done) * len(batches), verbose) as loop.advance:
            trainer.fit(
                batches,
                epochs=rounds,
                initial_epoch=done,
                shuffle=False,
                callbacks=[loop, *callbacks],
                verbose=0,
            )
    except KeyboardInterrupt:
        return "interrupted"
    return loop.stop_reason() or "callback"


def _labelled(name: str, model: Any, data: Any, threat: Threat) -> batching.Batch:
    whole = batching.whole(model, *batching.unpack(data))
    if whole.y is None:
        raise InputError(f"{name} needs labels. Pass (x, y), or a dataset of such pairs.")
    bound = BoundModel(model, whole.x, classes_for="harden")
    values, real = bound.split(whole.x)[0], real_features(bound, whole.x)
    check_inputs(threat, without_padding(threat.space, values, real))
    return whole._replace(y=bound.labels(whole.y))


def _threats(
    model: Any, threat: Threat, train: batching.Batch, validation: batching.Batch
) -> tuple[Threat, Threat, np.ndarray | None]:
    """(the threat to the training data, that to the validation data, the former's mask if it has a row per input)."""
    shape = BoundModel(model, train.x).shape
    if (mask := mask_by_input(threat, shape)) is None:
        return threat, threat, None
    first, second = mask_rows(len(mask), train.size, validation.size)
    return for_inputs(threat, shape, first), for_inputs(threat, shape, second), mask[first]


def _under(method: Any, stated: Threat, threat: Threat) -> Any:
    """An attack or a fuzzer that was built with the stated threat, for some of that threat's inputs."""
    if threat is stated or method.threat is None or exact_repr(method.threat) != exact_repr(stated):
        return method
    method = copy.copy(method)
    method.threat = method._limits = threat
    return method


def _generators(generator: Any) -> list[Any]:
    generators = list(generator) if isinstance(generator, list | tuple) else [] if generator is None else [generator]
    if not all(isinstance(one, Attack | Fuzzer) for one in generators):
        raise InputError(
            f"generator must be attacks or fuzzers, such as kc.fuzzing.FOLFuzz(threat); got {generator!r}."
        )
    return generators


def _supply(
    train: batching.Batch,
    stated: Threat,
    of_training: Threat,
    generators: list[Any],
    selector: Any,
    seeds: int,
    most: int,
    seed: int,
) -> CaseGenerator:
    by, strategy = ("", "") if callable(selector) else _SELECTORS[one_of("selector", selector, _SELECTORS)]

    def generate(one: Any, model: Any, x: Any, y: np.ndarray, seed: int) -> Any:
        budget = {"budget": _CANDIDATES_PER_SEED * len(y)} if isinstance(one, Fuzzer) else {}
        return one(model, x, y, seed=seed, verbose=False, **budget)

    def supply(model: Any, number: int) -> tuple[Any, np.ndarray, int, Cost]:
        rng = np.random.default_rng([seed, number, 1])
        rows, drawn = rng.permutation(train.size)[:seeds], int(rng.integers(2**31))
        (x, y), threat = batching.take((train.x, train.y), rows), for_rows(model, train.x, of_training, rows)
        if generators:
            x, y, x0, cost = successes(
                [generate(_under(one, stated, threat), model, x, y, drawn) for one in generators]
            )
        else:
            x, y, x0, cost = robot_cases(model, x, y, threat, drawn)
        n = min(most, len(y))
        if n in (0, len(y)):
            chosen = np.arange(n)
        elif callable(selector):
            chosen = np.asarray(selector(model, Cases(x, y, x0), n))
            if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or ((chosen < 0) | (chosen >= len(y))).any():
                raise InputError(f"The selector must return indices into the pool of {len(y)} cases; got {chosen!r}.")
        else:
            # The FOL that counts the change from x0 holds only in the ball, which other generators may leave.
            in_ball = all(one.threat and exact_repr(one.threat) == exact_repr(stated) for one in generators)
            # The pool's rows are no longer the mask's, so FOL is taken over all the features.
            ball = stated if threat is stated else Threat(stated.eps, stated.norm, space=stated.space)
            pool = Cases(x, y, x0 if in_ball else None)
            try:
                selected = select(model, pool, n, by, strategy, ball, seed=drawn)
            except NotFinite:
                warn(
                    "Some cases have a gradient that is NaN or infinite, so they are selected by DeepGini, not by FOL."
                )
                selected = select(model, pool, n, "deep_gini", strategy, seed=drawn)
            chosen, cost = selected.indices, cost + selected.cost
        return batching.take(x, chosen), y[chosen], len(y), cost

    return supply


def _static_only(history: list[Round]) -> list[str]:
    first, last = history[0], history[-1]
    static, robust = (
        last.static_accuracy - first.static_accuracy,
        last.robust_accuracy - first.robust_accuracy,
    )
    if static >= 0.1 and robust < 0.02:
        return [
            f"Static accuracy rose to {last.static_accuracy:.1%}, but robust accuracy is {last.robust_accuracy:.1%}, "
            f"from {first.robust_accuracy:.1%}: the model has learnt the old examples, and a fresh attack still breaks "
            "it. Use retraining='adversarial', with more updates if you already do."
        ]
    return []
