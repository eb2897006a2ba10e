"""`harden`: RobOT's loop of generating, selecting, retraining and attacking afresh."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kerascov._src.core.context import Cost, RunContext, completed
from kerascov._src.core.errors import InputError, NotFinite, one_of, real_number, warn, whole_number
from kerascov._src.core.identity import as_json, checksum, described
from kerascov._src.core.judgement import outcome
from kerascov._src.core.storage import PathLike
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.measure.deepsec import defence
from kerascov._src.problem import data as batching
from kerascov._src.problem.checks import keras_model, refuse_black_box
from kerascov._src.problem.clone import copy_of
from kerascov._src.problem.identity import architecture, wrapper_settings
from kerascov._src.problem.problem import Problem
from kerascov._src.problem.recipe import declare
from kerascov._src.problem.threats.base import ThreatModel, is_averaged
from kerascov._src.problem.wrappers import Classifier
from kerascov._src.report.audit import Audit
from kerascov._src.report.changes import Judgement
from kerascov._src.report.gallery import Names
from kerascov._src.search.attacks.base import Attack
from kerascov._src.search.attacks.cascade import Attacks, check_attacks
from kerascov._src.search.certification.reading import check_provable
from kerascov._src.search.evaluation.answers import CLEAN
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.train import telling
from kerascov._src.train.balance import AlertRate, ClassLift, accuracies_to_keep
from kerascov._src.train.cases import CaseGenerator, usual_seeds
from kerascov._src.train.checkpoint import Checkpointer, stored_at
from kerascov._src.train.history import Hardened
from kerascov._src.train.judging import Judge
from kerascov._src.train.preparation import MADE_UP, Prepared, batch_norms, frozen, overlap, prepared, safe_fine_tuning
from kerascov._src.train.repair import Repair, repair_of
from kerascov._src.train.retraining import Retrainer, RoundDataset
from kerascov._src.train.rounds import (
    RoundEvaluator,
    RoundLog,
    RoundsAsEpochs,
    inputs_to_attack,
    inputs_to_sweep,
    seen_and_unseen,
)
from kerascov._src.train.trade import Terms, Trade

_PASSES_OVER_THE_DATA = 3
_EXAMPLES_PER_ROUND = (2_500, 150_000)
_LEAST_PASSES_PER_EXAMPLE = 5
_MAX_CLEAN_DROP, _MAX_CLASS_DROP = 0.15, 0.1
_LIFTED_SHARE = 0.2  # of a class's limit, so that the rest is left for what training inputs do not show
_TESTED = 2  # times as many inputs are attacked in the test data as in a round
_ALERT_INPUTS = 5000


def harden(
    model: Any,
    data: Any,
    validation_data: Any = None,
    threat: ThreatModel | Sequence[ThreatModel] | Mapping[str, ThreatModel] | Audit | None = None,
    target: float | None = None,
    *,
    test_data: Any = None,
    generator: Attack | Fuzzer | Sequence[Attack | Fuzzer] | None = None,
    selector: str | Callable[[Any, Any, int], Any] = "be_st",
    clipped: bool = False,
    retraining: str = "adversarial",
    rounds: int = 4,
    updates: int | None = None,
    seeds: int | None = None,
    cases: int = 500,
    max_clean_drop: float | None = None,
    max_class_drop: float | None = None,
    class_weight: Mapping[int, float] | str | None = None,
    class_names: Sequence[str] | None = None,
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
    the validation data. This is the loop of RobOT (Wang et al.). A round is returned only if its gain is beyond chance
    and worth its loss.

    Args:
        data: The training data, as `(x, y)`, `(x, y, sample_weights)` or a batched dataset. Data of over a gigabyte is
            streamed.
        validation_data: `(x, y)` or a batched dataset that shares no input with `data`. It is cut to a gigabyte.
        threat: One, a list or a dict by name, which are all trained against at once. Or an audit of this model, whose
            findings are then repaired at its threshold. The budget of a `kc.Threat` is raised from the model's breaking
            point for as long as clean accuracy allows.
        target: Stop once robust accuracy under the first threat reaches this, on the validation data.
        test_data: Further data, which chooses nothing. The run ends by comparing the two models on it.
        generator: The attacks or fuzzers that make the cases; by default RobOT's FGSM and PGD, under the first threat.
        selector: How cases are chosen: "be_st", "km_st", "deep_gini" or "random", as in `kc.selection`.
            Or a function `f(model, pool, n)` that gives indices into a pool, which has `x`, `y` and `x0`.
        clipped: Whether "be_st" and "km_st" rank by the clipped scores of RobOT's experiments; see
            `kc.selection.select`.
        retraining: "adversarial" trains on the cases and on fresh PGD examples in every batch. "append" is the paper's:
            cases join the training data, which raises static accuracy but hardly robust accuracy. "certified" trains on
            interval bounds, needs no cases, and chooses the round that they prove most of.
        rounds: The most rounds to run.
        updates: Batches per round; by default three passes over the data, within 2,500 to 150,000 examples, or as
            many as let all rounds fit the time limit.
        seeds: How many training inputs each round generates from. By default 1,000, or fewer if they would cost over a
            tenth of a round of adversarial retraining.
        cases: The most cases to select in each round.
        max_clean_drop: The loss of clean accuracy that you accept, as a share of all inputs. By default each point of
            loss must buy 1.5 points of gain, and at most 0.15 is lost.
        max_class_drop: The clean accuracy that any class may lose, as a share of its inputs. Only a loss that is beyond
            doubt counts. By default it is 0.1, or `max_clean_drop` if that has been raised.
        class_weight: As for `fit`, or "balanced". With neither this nor sample weights, the classes weigh what they
            seem to have weighed when the model was trained.
        class_names: What messages call each class. By default those of the audit or of the data.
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
        hardened = kc.harden(model, (x_train, y_train), (x_val, y_val), threat, test_data=(x, y), rounds=1)
        print(hardened.verdict)
        hardened.model.save("hardened.keras")
        ```
    """
    run, attacks = RunContext(time_limit, seed, verbose), check_attacks(attacks)
    refuse_black_box(model, "harden", "weights")
    repair = repair_of(model, threat)
    threats, first = [repair.threats[name] for name in repair.trained] or [repair.first], repair.first
    if one_of("retraining", retraining, ("adversarial", "append", "certified")) == "certified":
        if len(threats) > 1 or not repair.trained:
            raise InputError("Certified retraining is against one threat. Give that one alone.")
        check_provable(model, first, "Certified retraining", training=True)
    tunes, has_cases = retraining != "append", retraining != "certified" and bool(repair.trained)
    retraining = retraining if repair.trained else "append"  # a weak class or slice needs no attack
    target = math.inf if target is None else real_number("target", target, 0, 1)
    terms = _terms(repair, max_clean_drop, max_class_drop)
    rounds, batch_size = whole_number("rounds", rounds), whole_number("batch_size", batch_size, len(threats))
    passes = math.inf if max_passes is None else whole_number("max_passes", max_passes)
    given = prepared(repair, data, validation_data, test_data, class_weight, run)
    train, validation, objective = given.train, given.validation.rows, given.problem.objective
    names, first, threats = (
        given.problem.names(class_names)[0],
        given.problem.settled(first),
        list(map(given.problem.settled, threats)),
    )
    repair.check_fits(given.problem, names, given.learnt)
    names = Names(names or repair.class_names, objective.classes or objective.parts, None, 0, np.arange(0)).classes

    usual = math.ceil(np.clip(_PASSES_OVER_THE_DATA * given.total, *_EXAMPLES_PER_ROUND) / batch_size)
    usual = usual if updates is None else whole_number("updates", updates)
    stored, most = stored_at(checkpoint), inputs_to_attack(usual * batch_size)
    earlier = stored.recipe if stored else {}
    cases_of = CaseGenerator(train, first, generator, selector, seeds, cases, run, clipped, given.rows.weights)
    copy = copy_of(repair.model, batching.few(validation.x))
    declare(keras_model(copy), repair.declaration)
    working = Problem(copy, train.x, None, first)
    working.learn_from(given.problem)
    judging: Any = attacks, names, run, retraining == "certified"
    judge = Judge(working, repair.threats, given.validation, most, *judging)
    tester = given.test and Judge(working, repair.threats, given.test, _TESTED * most, *judging)
    tuning, pace = stored.fine_tuning if stored else None, 0.0
    if not stored and tunes and optimizer is None:
        run.say("Finding a safe learning rate")
        planned = min(rounds * usual, passes / batch_size / _LEAST_PASSES_PER_EXAMPLE)
        rate = max(one.training_rate for one in threats)
        tuning, pace = safe_fine_tuning(working, given, rate, planned, batch_size, run)
    run.say(f"Judging the model as it is, under {', '.join(repair.threats)}")
    verify = RoundEvaluator(judge, terms, rounds, train.x, run)
    spent, corruptions = verify.given.cost, next(filter(is_averaged, threats), None)
    # Some unseen kinds move pixels, and a repair of several threats has more to judge already.
    swept = 0 if objective.overlays_input or len(repair.threats) > 1 else inputs_to_sweep(corruptions, run, passes)
    before = completed(seen_and_unseen(working, corruptions, validation, swept, run))
    closing = sum([spent] * (2 * _TESTED if tester else 0), before.cost if before else Cost())

    alerts = None
    is_binary = objective.classes == 2 and isinstance(working.spec, Classifier)
    if is_binary and tunes and not (retraining == "certified" or optimizer or given.stated_weights):
        some = train.take(np.random.default_rng(run.seed).permutation(train.size)[:_ALERT_INPUTS])
        x, y = batching.concatenate([some[:2], validation[:2]])
        alerts = AlertRate(working, x, y, repair.weak, run)

    def retrainer(count: int) -> Retrainer:
        lift = None
        if tunes and objective.classes and terms.max_class_drop < 1:
            right = verify.baseline.clean[""].held, validation.y
            to_keep = accuracies_to_keep(given.learnt, right, objective.classes)
            lift = ClassLift(to_keep, train.y, _LIFTED_SHARE * terms.max_class_drop, rounds * count)
        batches = RoundDataset(given.rows, count, batch_size, retraining, run.seed)
        return Retrainer(working.spec, threats, batches, rounds, optimizer, run.seed, tuning and tuning[0], lift)

    held_still = contextlib.ExitStack()
    held_still.enter_context(frozen(batch_norms(working.model) if tuning and tuning.frozen_batch_norm else []))
    trainer = retrainer(updates or earlier.get("updates", usual))
    # The rate must have fallen before the time is up. Fewer updates may each need a longer attack, so it is done twice.
    for _ in range(2 if pace and updates is None and run.left is not None else 0):
        seconds = max(run.limit - run.seconds - closing.seconds - rounds * spent.seconds, (run.left or 0) / 2)
        if (fitting := trainer.updates_within(seconds / rounds, pace)) < len(trainer.batches):
            trainer = retrainer(fitting)
    batches = trainer.batches
    cases_of.seeds = seeds or earlier.get("seeds", usual_seeds(len(batches) * batch_size if tunes else math.inf))

    shared = int(overlap(train.x, validation.x).sum())
    warnings = [*telling.overlaps(shared, validation.size), *trainer.doubts, *repair.doubts]
    for message in warnings:
        warn(message)
    warnings += (made_up := [one for one in given.problem.warnings if one.startswith(MADE_UP)])
    halvings = {name: judge.halvings[name] for name in repair.trained if batches.attacked and name in judge.halvings}
    log = RoundLog(run, target, terms, rounds, passes, trainer.update_cost, spent, halvings, closing=closing)
    call = checkpoint and _identity(repair, given, cases_of, trainer, terms, retraining, attacks)
    saved, original = Checkpointer(checkpoint, call or {}, trainer, log, tuning), trainer.model.get_weights()
    if stored:
        saved.resume(stored, verify.given)
    else:
        log.add(verify.given, original)
        saved.save()
    run.say(telling.round_line(log, judge))

    @contextlib.contextmanager
    def one_round(number: int) -> Iterator[None]:
        shares = log.next_shares()
        batches.shares = [shares.get(name, 1.0) for name in repair.trained]
        pool = cases_of.generate(working, number, batches.shares[0]) if has_cases else None
        chosen: Any = None if pool is None else cases_of.select(working, pool, number)
        batches.start_round(number, chosen)
        yield  # fit retrains for one epoch
        counts = {} if pool is None else {"generated": len(pool.y), "selected": len(chosen[1])}
        try:
            if alerts:
                alerts.restore()
            log.add(verify(), trainer.model.get_weights(), shares=shares, **counts)
            run.say(telling.round_line(log, judge))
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

    held_still.close()
    doubts = [*log.warnings, *telling.advice(log, stop_reason, optimizer is not None, corruptions)]
    tested, trade = None, Trade()
    if tester and log.best_round and stop_reason != "interrupted":
        run.say("Comparing the two models on the test data")
        with run.interruptible():
            tester.halvings, standings = judge.halvings, []
            for weights in (original, log.best_weights):
                trainer.model.set_weights(weights)
                standings.append(tester())
            old, new = standings
            tested, trade = Judgement(tester.changes(old, new)), terms.weigh(tester, old, new)
            doubts += [*new.warnings, *telling.unconfirmed(trade)]
    trainer.model.set_weights(log.best_weights)
    after = seen_and_unseen(working, corruptions, validation, swept, run) if log.best_round else before
    for message in (doubts := list(dict.fromkeys(doubts))):
        warn(message)
    return Hardened(
        model=trainer.model,
        clean_accuracy=log.best.clean_accuracy,
        robust_accuracy=log.best.robust_accuracy,
        best_round=log.best_round,
        stop_reason=run.stop_reason or stop_reason,
        history=tuple(log.history),
        threat=first,
        defence=defence(repair.model, working.spec, validation.x, validation.y) if objective.classes else None,
        overlap=shared,
        warnings=warnings + doubts,
        cost=run.cost + Cost(2 * validation.size),
        before=before,
        after=after,
        metrics=log.best.metrics,
        certified_accuracy=log.best.certified_accuracy,
        **(tuning._asdict() if tuning else {}),
        class_weight=None if given.class_weights is None else dict(enumerate(given.class_weights.tolist())),
        verdict=telling.verdict(log, names, tested, trade),
        status=outcome(
            not trade.admissible,
            tested is not None and not trade.objection and not any("test" in one for one in made_up),
        ),
        changes=tested and tested.frame(metrics=False),
        changed_metrics=tested and tested.frame(metrics=True),
    )


def _terms(repair: Repair, max_clean_drop: float | None, max_class_drop: float | None) -> Terms:
    accepted = 0.0 if max_clean_drop is None else real_number("max_clean_drop", max_clean_drop, 0, 1)
    most = _MAX_CLEAN_DROP if max_clean_drop is None else accepted
    if max_class_drop is None:  # a class's limit must not undo what the caller allows
        max_class_drop = most if most > _MAX_CLEAN_DROP else _MAX_CLASS_DROP
    aims = [*repair.trained, *([CLEAN] if repair.weak or repair.has_weak_part else [])]
    return Terms(aims, repair.weak, most, real_number("max_class_drop", max_class_drop, 0, 1), accepted, repair.audited)


def _identity(
    repair: Repair,
    given: Prepared,
    cases: CaseGenerator,
    trainer: Retrainer,
    terms: Terms,
    retraining: str,
    attacks: Attacks,
) -> dict[str, Any]:
    """What must be equal in a call that resumes. The names and forms are those of stored checkpoints."""
    batches, selector = trainer.batches, getattr(cases.selector, "func", cases.selector)
    sizes, validation = (len(batches), batches.size, cases.seeds, cases.cases), given.validation.rows
    model, threats = repair.model, " and ".join(one.identity() for one in repair.threats.values())
    recipe = [retraining, *sizes, getattr(selector, "__name__", as_json(selector)), trainer.seed, trainer.attack_steps]
    return {
        "model": checksum(keras_model(model).get_weights()),
        "architecture": architecture(model, validation.x),
        "data": checksum((*batches.train, validation.x, validation.y)),
        "threat": threats,
        "classifier": wrapper_settings(model),
        "generator": [[type(one).__name__, described(one, (Criterion,))] for one in cases.methods],
        "optimizer": type(trainer.optimizer).__name__,
        "max_clean_drop": terms.max_clean_drop,
        "max_class_drop": terms.max_class_drop,
        "accepted loss": terms.accepted,
        "findings": [*terms.aims, *terms.weak],
        "weights": checksum(given.stated_weights),
        "recipe": [*recipe, "clipped"] if cases.clipped else recipe,
        "attacks": repr(attacks),
    }
