"""CAGFuzz's three experiments, with distortion reported and noise of the same size as a control."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import ops

from kerascov import attacks, fuzzing
from kerascov._src.core.context import completed
from kerascov._src.problem import data
from kerascov._src.problem.checks import keras_model
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.search.generative.aeg import AEG
from kerascov._src.search.generative.features import DeepFeatureFilter
from kerascov._src.studies import steps
from kerascov._src.studies.claims import Analysis, spread, values, wide
from kerascov._src.studies.steps import Pair, StudyContext, Trial, Unit

PAPER = "Zhang et al., CAGFuzz: Coverage-Guided Adversarial Generative Fuzzing Testing for Image-Based Systems"
_TRAINED_ON, _CALIBRATION_INPUTS = 0.65, 1000
_CANDIDATES, _IMAGES_AT_ONCE = 20, 128
_RETRAININGS = ("before", "seeds", "cagfuzz", "fgsm", "deephunter")
DATA_SETS = ("mnist", "cifar10")
_ERRORS = {"FGSM": (162, 69), "DeepHunter": (670, 193), "DeepXplore": (34, 20)}  # on MNIST, on CIFAR-10
_UNTRACEABLE = "The paper's count cannot be traced to any released loop, weights or images"


def units(study: StudyContext, seed: int) -> list[Unit]:
    trained = {name: Unit(steps.trained, name, seed) for name in study.models}
    twins = {name: Unit(steps.twin, name, seed) for name in study.models}
    # The generator is most of the study's cost, so without checkpoints one serves all seeds.
    shared = {"generator": Unit(generator, "", seed if study.size.checkpoints else 0)}
    shared["extractor"] = twins[list(study.models)[-1]]
    found = [*trained.values(), *twins.values(), shared["generator"]]
    for name in study.models:
        sources = {f"source {other}": unit for other, unit in trained.items()}
        mutated = Unit(errors, name, seed, needs={**shared, "trained": trained[name], "twin": twins[name]})
        found += [Unit(transfer, name, seed, needs={"generator": shared["generator"], **sources}), mutated]
        found.append(Unit(steered, name, seed, needs={**shared, "trained": trained[name]}))
        needs = {"trained": trained[name], "errors": mutated}
        found.append(Unit(mixed, name, seed, needs=needs))
        found += [Unit(relearning, name, seed, how, needs=needs) for how in ("none", "seeds", "cagfuzz")]
        found += [Unit(retraining, name, seed, how, needs=needs) for how in _RETRAININGS]
    return found


def _new_aeg(study: StudyContext, seed: int = 0) -> AEG:
    shape, space = study.train[0].shape[1:], study.threat.space
    return AEG(shape, study.size.generator_size, domains="class_pairs", space=space, seed=seed)


def generator(trial: Trial) -> None:
    """The authors saved mutants from the first step of training on, so the checkpoints are spread evenly over it."""
    aeg, size, steps_done = _new_aeg(trial.study, trial.unit.seed), trial.size, itertools.count()

    def keep(batch: int, logs: Any) -> None:
        turn = next(steps_done) * size.checkpoints // (keeper.params["steps"] * size.generator_epochs)
        if size.checkpoints and f"checkpoint {turn}.0" not in trial.arrays:
            trial.keep(f"checkpoint {turn}", *keeper.model.get_weights())

    keeper = keras.callbacks.LambdaCallback(on_train_batch_end=keep)
    aeg.compile()
    aeg.fit(*trial.study.train, epochs=size.generator_epochs, shuffle=False, verbose=0, callbacks=[keeper])
    trial.keep("weights", *aeg.get_weights())


def _aeg(trial: Trial, state: str = "weights") -> AEG:
    aeg = trial.study.kept("aeg", lambda: _new_aeg(trial.study))
    aeg.set_weights(trial.got("generator", state))
    return aeg


def _in_turns(trial: Trial, count: int) -> Iterator[tuple[AEG, np.ndarray]]:
    """The generator at each checkpoint, with the rows that it mutates."""
    kept = (f"checkpoint {turn}" for turn in range(trial.size.checkpoints))
    states = [state for state in kept if trial.got("generator", state)] or ["weights"]
    for turn, state in enumerate(states[:count]):
        yield _aeg(trial, state), np.arange(turn, count, len(states))


def _reconstructed(trial: Trial, examples: Pair) -> np.ndarray:
    """Each image, translated to its class's partner and back."""
    (x, y), made = examples, examples[0].copy()
    for aeg, rows in _in_turns(trial, len(y)):
        for part in np.array_split(rows, math.ceil(len(rows) / _IMAGES_AT_ONCE)):
            made[part] = ops.convert_to_numpy(aeg(x[part], labels=y[part]))
    return made


def _filter(trial: Trial) -> DeepFeatureFilter:
    study = trial.study
    if study.filter is not None or trial.size.generator_size == "paper":
        return study.filter or study.kept("vgg", DeepFeatureFilter)
    extractor = keras_model(study.model(list(study.models)[-1], trial.got("extractor"), "extractor"))
    examples = steps.first(study.train, _CALIBRATION_INPUTS)
    return DeepFeatureFilter(extractor, "penultimate").calibrate(*examples, space=study.threat.space, seed=trial.seed)


def _fgsm(trial: Trial, model: Any, seeds: Pair) -> attacks.AttackResult:
    """The paper gives no budget. A third of the threat's is 0.1 on MNIST."""
    return completed(attacks.FGSM(trial.threat.with_eps(trial.threat.eps / 3))(model, *seeds))


def transfer(trial: Trial) -> None:
    """How useful one mutant of each of a few images is as training data, by the model that made it."""
    study, name, rng = trial.study, trial.unit.model, np.random.default_rng(trial.seed)
    per_class, labels = trial.size.per_class or (100 if study.colour else 10), study.train[1]
    rows = np.concatenate([rng.permutation(np.flatnonzero(labels == c))[:per_class] for c in np.unique(labels)])
    x, y = few = study.train[0][rows], labels[rows]
    extra = {"none": x[:0], "repeated": x, "aeg": _reconstructed(trial, few)}
    for source in study.models:
        made = _fgsm(trial, study.model(source, trial.got(f"source {source}")), few).x
        extra["own fgsm" if source == name else f"fgsm of {source}"] = made
    for variant, added in extra.items():
        examples = np.concatenate([x, added]), np.resize(y, len(x) + len(added))
        # The salt keeps a model from sharing its first weights with the source of its "own" examples.
        model = trial.from_scratch(examples, trial.size.transfer_epochs, salt=2)
        trial.record("transfer", {"clean_accuracy": steps.accuracy(model, study.test)}, variant)


def _halves(trial: Trial) -> tuple[Pair, Pair]:
    """Test inputs to mutate, and others to score on: a mutant in training gives its seed away."""
    (x, y), count = trial.study.test, min(trial.size.mutated, len(trial.study.test[1]) // 2)
    return (x[:count], y[:count]), (x[count:], y[count:])


def errors(trial: Trial) -> None:
    study, model, space = trial.study, trial.original(), trial.threat.space
    seeds = steps.correct(model, _halves(trial)[0])
    count, width = len(seeds[1]), steps.pixel_range(study)
    judge, runs, mutants = _filter(trial), [], []
    for aeg, rows in _in_turns(trial, count):
        fuzzer = fuzzing.CAGFuzz(aeg, filter=judge, criterion=steps.EveryMutant(), mutants=1)
        runs.append(steps.fuzzed(trial, fuzzer, model, data.take(seeds, rows), budget=len(rows)))
        x, y, index = steps.all_mutants(runs[-1], "x", "y", "seed_index")
        mutants.append((x, y, rows[index]))
    trial.keep("cagfuzz", *data.concatenate(mutants))
    found = {"deephunter": steps.one_transform_each(trial, model, seeds)}
    trial.keep("deephunter", *steps.all_mutants(found["deephunter"], "x", "y", "seed_index"))
    # Fuzzers skip misclassified seeds. Without mutants of those, a mixed set would be easier than a clean one.
    x, y = (part[round(_TRAINED_ON * len(part)) :] for part in _halves(trial)[0])
    wrong = ~steps.holds(model, (x, y))
    trial.keep("of_misclassified", _reconstructed(trial, (x[wrong], y[wrong])), y[wrong])
    some = steps.first(seeds, _IMAGES_AT_ONCE)
    size = np.median(steps.distances(study, _reconstructed(trial, some), some[0])[0])
    kept = sum(len(y) for _, y, _ in mutants)
    trial.record("generator", {"l2": size / width, "share_past_filter": kept / count})
    noise = fuzzing.RandomNoise(Threat(float(size), "l2", space=space))
    found["noise"] = steps.fuzzed(trial, noise, model, seeds, budget=count)
    rival = fuzzing.DeepXplore(study.model(trial.unit.model, trial.got("twin"), "twin"), space=space)
    found["deepxplore"] = steps.fuzzed(trial, rival, model, steps.first(seeds, trial.size.attacked))
    failures = {"cagfuzz": (*data.concatenate([(one.l2, one.linf) for one in runs]), sum(r.cost.passes for r in runs))}
    failures |= {name: (cases.l2, cases.linf, cases.cost.passes) for name, cases in found.items()}
    fgsm = _fgsm(trial, model, seeds)
    failures["fgsm"] = (*(norm[fgsm.success] for norm in steps.distances(study, fgsm.x, fgsm.x0)), fgsm.cost.passes)
    trial.keep("fgsm", fgsm.x, fgsm.y, np.arange(count))
    trial.keep("seeds", *seeds, np.arange(count))
    for name, (l2, linf, passes) in failures.items():
        l2_median, linf_median = (np.median(norm) / width if len(norm) else math.nan for norm in (l2, linf))
        tried = min(count, trial.size.attacked) if name == "deepxplore" else count
        figures = {"errors_per_2000": 2000 * len(l2) / tried, "l2": l2_median, "linf": linf_median}
        trial.record("errors", figures | {"passes": passes, "seeds": tried}, name)


def steered(trial: Trial) -> None:
    """Our extension, beside the paper's search and noise, all with the same threat and number of candidates."""
    model, aeg, judge = trial.original(), _aeg(trial), _filter(trial)
    threat = Threat(trial.size.steered_l2 * steps.pixel_range(trial.study), "l2", space=trial.threat.space)
    seeds = steps.correct(model, steps.first(trial.study.test, trial.size.attacked))
    for name, fuzzer in {
        "steered": fuzzing.CAGFuzz(aeg, threat, filter=judge, steer=True),
        "unsteered": fuzzing.CAGFuzz(aeg, threat, filter=judge),
        "noise": fuzzing.RandomNoise(threat),
    }.items():
        found = steps.fuzzed(trial, fuzzer, model, seeds, budget=_CANDIDATES * len(seeds[1]), restart=True)
        figures = {"failing_seeds": found.seeds["failing"] / len(seeds[1]), "passes": found.cost.passes}
        trial.record("steering", figures, name)


def _split(trial: Trial, method: str) -> tuple[Pair, Pair]:
    """A method's mutants of 65% of the seeds, and those of the others."""
    x, y, index = trial.got("errors", method)
    early = index < _TRAINED_ON * len(trial.got("errors", "seeds")[1])
    return (x[early], y[early]), (x[~early], y[~early])


def _accuracies(trial: Trial, model: Any) -> dict[str, float]:
    unseen = steps.joined(_split(trial, "cagfuzz")[1], trial.got("errors", "of_misclassified"))
    clean, mutants = steps.holds(model, _halves(trial)[1]), steps.holds(model, unseen)
    figures = {"on_mixed": np.concatenate([clean, mutants]).mean(), "clean_accuracy": clean.mean()}
    return figures | {"on_mutants": mutants.mean() if len(mutants) else math.nan}


def mixed(trial: Trial) -> None:
    """Accuracy on the mixed set with each mutant's seed in its place, and with the mutants.

    A misclassified seed stays as it is in both, since the generator is told its true class and would repair it.
    """
    clean, mutants = (steps.holds(trial.original(), part) for part in (_halves(trial)[1], _split(trial, "cagfuzz")[1]))
    count = len(clean) + len(mutants) + len(trial.got("errors", "of_misclassified")[1])
    right = {"with_seeds": len(mutants), "with_mutants": mutants.sum()}
    trial.record("mixed", {name: float(clean.sum() + more) / count for name, more in right.items()})


def relearning(trial: Trial) -> None:
    """Figure 8: training from new weights, with 65% of the mutants, with their unchanged "seeds", or with "none"."""
    study, how, name = trial.study, trial.unit.variant, trial.unit.model
    examples = study.train if how == "none" else steps.joined(study.train, _split(trial, how)[0])
    weights, stages = study.initial_weights(name, trial.seed), [examples] * trial.size.epochs
    for epoch, model in enumerate(study.fit_by_stages(name, weights, stages, trial.seed), 1):
        trial.record("relearning", _accuracies(trial, model), amount=epoch)


def retraining(trial: Trial) -> None:
    """Figure 9: the trained model goes on, with equally many mutants of each method. "before" does not train."""
    study, how, model = trial.study, trial.unit.variant, trial.original()
    if how != "before":
        trial.record("fine_tuning", _accuracies(trial, model), amount=0)
        count = min(len(_split(trial, method)[0][1]) for method in _RETRAININGS[1:])
        added = _split(trial, how)[0]
        rows = np.random.default_rng(trial.seed).permutation(len(added[1]))[:count]
        stages = [steps.joined(study.train, (added[0][rows], added[1][rows]))] * trial.size.retraining_epochs
        models = study.fit_by_stages(trial.unit.model, trial.got("trained"), stages, trial.seed)
        for epoch, model in enumerate(models, 1):
            trial.record("fine_tuning", _accuracies(trial, model), amount=epoch)
    scores = steps.scores(trial, model, third=how in ("before", "cagfuzz"), test=_halves(trial)[1])
    trial.record("retraining", scores | _accuracies(trial, model))


def analyse(out: Analysis, table: pd.DataFrame, study: StudyContext) -> None:
    # Over several generators, the models that share one are one observation.
    by_generator = table.assign(model="") if study.size.checkpoints else table
    _transfer(out, by_generator, list(study.models))
    _errors(out, by_generator)
    _retraining(out, by_generator, study.size.epochs)
    shown = ["on_mixed", "clean_accuracy", "on_mutants"]
    out.draw("Training from new weights (Figure 8)", wide(table, "relearning"), shown, "epoch")
    out.draw("Fine-tuning on each method's mutants (Figure 9)", wide(table, "fine_tuning"), shown, "epoch")


def _transfer(out: Analysis, table: pd.DataFrame, models: list[str]) -> None:
    def after(*variants: str) -> pd.Series:
        return values(table, "transfer", "clean_accuracy", list(variants))

    paper = {"mnist": "73.0% against 60.7%", "cifar10": "32.1% against 14.7%"}
    out.rank("The AEG's mutants help as training data", paper, after("aeg"), after("none"))
    out.rank("Do the AEG's mutants help more than each image given twice?", None, after("aeg"), after("repeated"))
    paper = {"mnist": "73.0% against 71.1%", "cifar10": "32.1% against 31.3%"}
    out.rank("They help more than a model's own FGSM", paper, after("aeg"), after("own fgsm"))
    claim = "FGSM's examples help their own model most"
    if len(models) > 1:
        out.rank(claim, "Mostly", after("own fgsm"), after(*(f"fgsm of {name}" for name in models)))
    else:
        out.skip(claim, "Mostly", "Needs two models")


def _errors(out: Analysis, table: pd.DataFrame) -> None:
    def of(variant: str, metric: str = "errors_per_2000") -> pd.Series:
        return values(table, "errors", metric, variant)

    def distances(variant: str) -> str:
        return f" per 2,000 seeds, at L2 {spread(of('cagfuzz', 'l2'), '.2f')} and {spread(of(variant, 'l2'), '.2f')}"

    for name, (mnist, cifar10) in _ERRORS.items():
        paper = {"mnist": f"894 against {mnist}", "cifar10": f"284 against {cifar10}"}
        ours = f"{spread(of('cagfuzz'), '.0f')} against {spread(of(name.lower()), '.0f')}{distances(name.lower())}"
        out.incomparable(f"CAGFuzz finds more errors than {name}", paper, ours, _UNTRACEABLE)
    question = "Does CAGFuzz find more errors than noise of the same L2?"
    out.rank(question, None, of("cagfuzz"), of("noise"), ".0f", distances("noise"))
    steered = values(table, "steering", "failing_seeds", "steered")
    for variant, name in (("unsteered", "the paper's search"), ("noise", "noise")):
        question = f"Does our steered search fail more seeds than {name}, within the same L2?"
        out.rank(question, None, steered, values(table, "steering", "failing_seeds", variant))


def _retraining(out: Analysis, table: pd.DataFrame, epochs: int) -> None:
    def tuned(variant: str, metric: str = "on_mixed") -> pd.Series:
        return values(table, "retraining", metric, variant)

    def relearned(variant: str) -> pd.Series:
        return values(table, "relearning", "on_mixed", variant, amount=epochs)

    claim = "Accuracy is higher on clean inputs than on a set mixed with mutants"
    sides = values(table, "mixed", "with_seeds"), values(table, "mixed", "with_mutants")
    out.rank(claim, {"mnist": "LeNet-5: 98.6% against 93.0%"}, *sides)
    claim = "Training with 65% of the mutants raises the mixed figure"
    out.rank(claim, "Figure 8", relearned("cagfuzz"), relearned("none"))
    question = "Does training with the mutants raise the mixed figure more than with their unchanged seeds?"
    out.rank(question, None, relearned("cagfuzz"), relearned("seeds"), ".2%")
    for name in ("FGSM", "DeepHunter"):
        claim = f"Fine-tuning on them raises it more than on as many mutants of {name}"
        out.rank(claim, "Figure 9", tuned("cagfuzz"), tuned(name.lower()))
    question = "Does fine-tuning on the mutants raise robust accuracy at ε/3?"
    out.rank(question, None, tuned("cagfuzz", "robust_at_third"), tuned("before", "robust_at_third"))
