"""Yan et al.'s four questions: does coverage track robustness, find faults, guide retraining, or agree with itself?"""

import copy
import dataclasses
import itertools
from typing import Any

import numpy as np
import pandas as pd

from kerascov import attacks, coverage, fuzzing
from kerascov._src.core.context import completed
from kerascov._src.measure.coverage.criteria import SurpriseCoverage
from kerascov._src.measure.coverage.criterion import State
from kerascov._src.measure.neurons import NeuronLayout, Neurons
from kerascov._src.measure.probe import Probe
from kerascov._src.studies import claims, steps
from kerascov._src.studies.claims import PARENT, Analysis, only, spread, taus, values, wide
from kerascov._src.studies.steps import ATTACK_METRICS, StudyContext, Trial, Unit, reseed
from kerascov._src.train.adversarial import AdversarialTraining

PAPER = "Yan et al., Correlations Between Deep Neural Network Model Coverage Criteria and Model Quality"
_PGD_STEPS, _GROWTH_POINTS = 20, 10
_PRESERVED = ("nc", "kmnc", "nbc", "snac")
_GUIDES = {
    "deephunter at equal cost": coverage.NC,
    "unguided, seeds only": steps.NoMutant,
    "unguided, every mutant": steps.EveryMutant,
}
_THRESHOLDS = (0.1, 0.3, 0.5, 0.7, 0.9)
DATA_SETS = ("mnist", "cifar10", "svhn")
_RELEASED = "The authors' released table has τ = "  # which disagrees with their text


def units(study: StudyContext, seed: int) -> list[Unit]:
    found, last = [], study.size.steps
    for name in study.models:
        base = {"trained": Unit(steps.trained, name, seed)}
        mutated = {**base, "faults": Unit(faults, name, seed, needs=base)}
        ordered = {**base, "suites": Unit(suites, name, seed, needs=mutated)}
        found += [*mutated.values(), ordered["suites"], Unit(growth, name, seed, needs=base)]
        found += [Unit(nested, name, seed, "guided", step, ordered) for step in range(1, last + 1)]
        found.append(Unit(nested, name, seed, "random", last, ordered))
        found += [Unit(crossed, name, seed, how, needs=mutated) for how in ("none", "mutants", "no mutants", "pgd")]
    return found


def _tracker(study: StudyContext, model: Any) -> coverage.Tracker:
    return tracker(model, study.train[0][:8], study.criteria).adapt(study.train[0])


def _attacked(trial: Trial, model: Any, attack: attacks.Attack | None = None, count: int | None = None) -> Any:
    attack = attack or attacks.PGD(trial.threat, _PGD_STEPS)
    return completed(attack(model, *steps.first(trial.study.test, count or trial.size.attacked), seed=trial.seed))


def faults(trial: Trial) -> None:
    study, model, width = trial.study, trial.original(), steps.pixel_range(trial.study)
    seeds = steps.correct(model, steps.first(study.test, trial.size.attacked))
    pgd = completed(attacks.PGD(trial.threat, _PGD_STEPS)(model, *seeds, seed=trial.seed))
    linf = steps.distances(study, pgd.x, pgd.x0)[1][pgd.success]
    found = {"pgd": (pgd.success.sum(), linf, pgd.cost)}
    single = steps.one_transform_each(trial, model, seeds)
    found["deephunter"] = single.seeds["failing"], single.linf, single.cost
    for name, guide in _GUIDES.items():
        fuzzer = fuzzing.DeepHunter(criterion=guide(), space=trial.threat.space)
        cases = steps.fuzzed(trial, fuzzer, model, seeds, budget=pgd.cost.passes, restart=True)
        found[name] = cases.seeds["failing"], cases.linf, cases.cost
    for name, (failing, linf, cost) in found.items():
        size = 255 * linf.mean() / width if len(linf) else np.nan
        trial.record("faults", {"mr": failing / len(seeds[1]), "linf_255": size, "passes": cost.passes}, name)

    training = steps.correct(model, steps.first(study.train, trial.size.mutated))
    for name, examples in (("test", steps.correct(model, study.test)), ("train", training)):
        trial.keep(name, *steps.all_mutants(steps.one_transform_each(trial, model, examples), "x", "y"))
    budget = 40 * trial.size.steps * trial.size.added  # enough failures for the greedy choice to matter
    failures = steps.fuzzed(trial, fuzzing.DeepHunter(space=trial.threat.space), model, training, budget=budget)
    trial.keep("failures", failures.x, failures.y)

    suite = coverage.Tracker(model, _PRESERVED).adapt(study.train[0]).update(study.test[0])
    for name, attack in (("pgd", None), ("preserving", attacks.CoveragePreservingPGD(trial.threat, suite))):
        result = _attacked(trial, model, attack, trial.size.preserved)
        unseen = result.success & ~np.any(list(suite.gain(result.x).values()), axis=0)
        trial.record("preserving", {"mr": result.success.mean(), "mr_adding_no_coverage": unseen.mean()}, name)


def growth(trial: Trial) -> None:
    model = trial.original()
    suite, found = _tracker(trial.study, model), _attacked(trial, model, count=5 * trial.size.attacked)
    for name, x in (("pgd", found.x), ("clean", found.x0)):
        suite.reset()
        for part in np.array_split(x, min(_GROWTH_POINTS, len(x))):
            result = suite.update(part).result()
            trial.record("growth", result, name, result.inputs)


def suites(trial: Trial) -> None:
    """Each step adds the failing inputs that raise coverage most, with every criterion weighted alike."""
    (x, y), size = trial.got("faults", "failures"), trial.size
    shuffled = np.random.default_rng(trial.seed).permutation(len(y))
    x, y, added = x[shuffled], y[shuffled], min(size.added, len(y) // size.steps)
    suite = _tracker(trial.study, trial.original()).update(trial.study.train[0])
    left, order = np.arange(len(y)), np.zeros(0, int)
    trial.record("suites", suite.result(), "guided", 0)
    for step in range(1, size.steps + 1):
        if added:
            gain = sum(gains / (np.abs(gains).max() or 1) for gains in suite.gain(x[left]).values())
            best = left[np.argsort(-gain, kind="stable")[:added]]
            left, order = np.setdiff1d(left, best), np.concatenate([order, best])
            suite.update(x[best])
        trial.record("suites", suite.result(), "guided", step)
    trial.keep("guided", x[order], y[order])
    trial.keep("random", x[: len(order)], y[: len(order)])


def nested(trial: Trial) -> None:
    cases = trial.got("suites", trial.unit.variant)
    count = len(cases[1]) * int(trial.unit.amount) // trial.size.steps
    model = trial.retrained(steps.first(cases, count))
    found = _attacked(trial, model)
    described = steps.attack_metrics(trial.study, model, found.x, found.y, found.x0)
    scores = steps.scores(trial, model, third=trial.unit.amount == trial.size.steps)
    trial.record("nested", {"cases": count, **scores, **described})


def crossed(trial: Trial) -> None:
    study, how = trial.study, trial.unit.variant
    mutants = trial.got("faults", "train")
    added = mutants if how == "mutants" else steps.first(study.train, len(mutants[1]))  # for as many updates
    model = trial.original() if how in ("none", "pgd") else trial.retrained(added)
    if how == "pgd":
        rng = np.random.default_rng(trial.seed)
        reseed(model, rng)
        trainer, rows = AdversarialTraining(model, trial.threat, seed=trial.seed), rng.permutation(len(study.train[1]))
        trainer.compile()
        options = {"epochs": trial.size.adversarial_epochs, "shuffle": False, "verbose": 0}
        trainer.fit(*(part[rows] for part in study.train), batch_size=trial.size.batch_size, **options)
    on_mutants = steps.accuracy(model, trial.got("faults", "test"))
    trial.record("crossed", {"on_mutants": on_mutants, **steps.scores(trial, model, third=False)})
    if how in ("none", "pgd"):
        suite = _tracker(study, model)
        nearest = attacks.CW(None, 50, rounds=1, learning_rate=0.1, initial_constant=10, space=trial.threat.space)
        for name, attack in (("pgd", None), ("cw", nearest)):
            found = _attacked(trial, model, attack)
            described = steps.attack_metrics(study, model, found.x, found.y, found.x0)
            trial.record("settings", {**suite.reset().update(found.x).result(), **described}, f"{how} {name}")


class SuiteNC(coverage.Criterion):
    """NC as in the authors' code: each layer is scaled by its extremes over the suite, so an input can lower it."""

    compiled = False

    def __init__(self, threshold: float) -> None:
        super().__init__(name=f"nc_{threshold:g}")
        self.threshold = threshold

    def profile(self, neurons: Neurons, fitted: Any) -> Any:
        return neurons.values

    def start(self, layout: NeuronLayout) -> State:
        far = np.full(layout.size, np.inf, "float32")
        return {"low": far, "high": -far, "layer": layout.layer_of}

    def update(self, state: State, rows: np.ndarray) -> State:
        return self.merge(state, {"low": rows.min(axis=0), "high": rows.max(axis=0)})

    def merge(self, state: State, other: State) -> State:
        return state | {"low": np.minimum(state["low"], other["low"]), "high": np.maximum(state["high"], other["high"])}

    def gain(self, state: State, rows: np.ndarray) -> np.ndarray:
        """On the suite's present scale."""
        levels = self._levels(state)
        return np.count_nonzero((rows > levels) & (state["high"] <= levels), axis=1)

    def result(self, state: State) -> float:
        return float(np.mean(state["high"] > self._levels(state)))

    def _levels(self, state: State) -> np.ndarray:
        if np.isinf(state["low"]).any():  # an empty suite
            return state["high"]
        starts = np.unique(state["layer"], return_index=True)[1]
        low, high = np.minimum.reduceat(state["low"], starts), np.maximum.reduceat(state["high"], starts)
        return (low + self.threshold * (high - low))[state["layer"]]


def default_criteria() -> list[Any]:
    return [*map(SuiteNC, _THRESHOLDS), "kmnc", "nbc", "snac", "tknc", "tknp", "lsc", "dsc"]


def tracker(model: Any, sample: np.ndarray, criteria: list[coverage.Criterion]) -> coverage.Tracker:
    """As in the authors' code, neurons are the elements of the first weighted layer and of the output.

    Surprise reads the second convolution. A criterion that was given layers of its own keeps them.
    """
    taps = Probe(model, sample).taps
    weighted, criteria = taps.layout("weighted"), [copy.copy(one) for one in criteria]
    convolutions = [path for path, kind in zip(weighted.paths, weighted.kinds, strict=True) if "Conv" in kind]
    for one in criteria:
        if isinstance(one, SurpriseCoverage) and convolutions:
            vars(one).setdefault("layers", convolutions[:2][-1:])
    return coverage.Tracker(model, criteria, [weighted.paths[0], taps.layout().paths[-1]], "element")


def analyse(out: Analysis, table: pd.DataFrame, study: StudyContext) -> None:
    criteria = [criterion.name for criterion in study.criteria]
    _coverage_and_robustness(out, table, criteria, study.size.steps)
    _faults(out, table)
    _growth(out, table, criteria)
    _retraining(out, table)
    runs = claims.distinct_runs([wide(one, "settings") for one in (table, *study.beside)])
    # An architecture on another data set is another model, as in the paper.
    settings = pd.concat([one.rename(f"{{}} {at}".format, level="model") for at, one in enumerate(runs)])
    _correlations(out, settings, criteria, len(runs))
    out.relate("Coverage against attack metrics", settings, criteria, ATTACK_METRICS)
    out.relate("Criteria against each other", settings, criteria, criteria)
    out.relate("Criteria as a suite grows", only(wide(table, "growth"), variant="pgd"), criteria, criteria)
    out.draw("Nested suites: coverage", wide(table, "suites"), criteria, "step")
    out.draw("Nested suites: robustness", wide(table, "nested"), ["robust_at_third", *ATTACK_METRICS], "step")
    out.draw("Coverage as a suite grows", wide(table, "growth"), criteria, "inputs")


def _coverage_and_robustness(out: Analysis, table: pd.DataFrame, criteria: list[str], last: int) -> None:
    start, end = (only(wide(table, "suites"), amount=step).groupby(PARENT).mean() for step in (0, last))
    rising = (end > start).mean(axis=1)
    ours = f"{spread(rising, '.0%')} of the criteria"
    out.above("Coverage rises along the nested suites", "Plots", rising, 0.5, ours)

    series = only(wide(table, "nested"), variant="guided").sort_index()[list(ATTACK_METRICS)].groupby(PARENT)
    monotone = series.agg(_is_monotone).sum(axis=1)
    # Noise alone keeps a series from being monotone, so its trend is given too.
    ranked = series.rank().assign(step=lambda frame: frame.index.get_level_values("amount"))
    trends = taus(ranked, [("step", name) for name in ATTACK_METRICS])
    ours = f"{spread(monotone, '.1f')} of {len(ATTACK_METRICS)} are monotone; {trends}"
    out.above("No attack metric is monotone along them", "None is monotone", 1.0 * (monotone == 0), 0.5, ours)
    guided, chance = (values(table, "nested", "robust_at_third", how, amount=last) for how in ("guided", "random"))
    question = "Do inputs chosen for coverage harden more than random ones?"
    out.rank(question, None, guided, chance, beside=" robust at ε/3")


def _is_monotone(series: pd.Series) -> bool:
    return series.nunique() > 1 and (series.is_monotonic_increasing or series.is_monotonic_decreasing)


def _correlations(out: Analysis, settings: pd.DataFrame, criteria: list[str], data_sets: int) -> None:
    paper = {"mnist": "16 of 88 cells above 0.4 on MNIST; none over three data sets"}
    cells = list(itertools.product(criteria, ATTACK_METRICS))
    out.little_link("Most correlations of coverage with attack metrics are weak", paper, settings, cells)
    paper = {"mnist": "τ = 0.84 on MNIST; 0.94 over three data sets"}
    out.link("NBC and SNAC agree", paper, settings, {("nbc", "snac"): 1})

    others = "nc_0.5" if "nc_0.5" in criteria else "nc", "kmnc", "tknc", "lsc", "dsc"
    caveat = out.caveat or ("" if data_sets > 1 else "The claim pools data sets. Give runs on others as `beside`")
    pooled = dataclasses.replace(out, caveat=caveat)  # which writes to the same lists
    claim, cells = "NBC and SNAC hardly correlate with the others", list(itertools.product(("nbc", "snac"), others))
    pooled.no_link(claim, f"The text says so. {_RELEASED}0.79 and 0.77 with KMNC", settings, cells)
    claim, signs = "NC, KMNC, TKNC, LSC and DSC correlate somewhat", dict.fromkeys(itertools.combinations(others, 2), 1)
    pooled.link(claim, f"The text says so. {_RELEASED}-0.2 for LSC with DSC", settings, signs)


def _faults(out: Analysis, table: pd.DataFrame) -> None:
    def mr(variant: str) -> pd.Series:
        return values(table, "faults", "mr", variant)

    paper = {
        "mnist": "99.9% to 100% against 2.8% to 4.3%",
        "cifar10": "89.8% to 99.9% against 42.2% to 42.9%",
        "svhn": "99.9% to 100% against 21.1% to 29.6%",
    }
    out.rank("PGD fails more seeds than DeepHunter", paper, mr("pgd"), mr("deephunter"))
    paper = {"mnist": "243 to 249 against 77", "cifar10": "93 to 107 against 8", "svhn": "166 to 175 against 9"}
    mutants, pgd = (values(table, "faults", "linf_255", variant) for variant in ("deephunter", "pgd"))
    out.rank("DeepHunter's changes are larger (L∞, of 255)", paper, mutants, pgd, ".0f")
    for variant, what in (("seeds only", "mutating only the seeds"), ("every mutant", "queueing every mutant")):
        question = f"At PGD's cost, does DeepHunter's guidance fail more seeds than {what}?"
        out.rank(question, None, mr("deephunter at equal cost"), mr(f"unguided, {variant}"))
    preserving, plain = (values(table, "preserving", "mr_adding_no_coverage", name) for name in ("preserving", "pgd"))
    ours = f"{spread(preserving)} of the inputs; plain PGD {spread(plain)}"
    claim = "An attack can succeed and add no coverage, on over 90% of inputs"
    out.above(claim, "Almost always", preserving, 0.9, ours)


def _growth(out: Analysis, table: pd.DataFrame, criteria: list[str]) -> None:
    def fifths(name: str, variant: str) -> pd.DataFrame:
        """The value after one, four and five fifths of the inputs."""
        curves = values(table, "growth", name, variant).droplevel("variant").unstack("amount")
        count = curves.shape[1]
        return curves.iloc[:, [count // 5 - 1, count - count // 5 - 1, -1]].set_axis([1, 4, 5], axis=1)

    measured = set(table.loc[table["part"] == "growth", "metric"])
    ratios = [name for name in criteria if name in measured and name.split("_")[0] in ("nc", "kmnc", "nbc", "snac")]
    claim = "NC, KMNC, NBC and SNAC level off: a fifth of the inputs gives over half"
    if ratios:
        early = pd.concat([(curve := fifths(name, "pgd"))[1] / curve[5] for name in ratios])
        out.above(claim, "Plots", early, 0.5, f"{spread(early, '.0%')} of the final value")
    else:
        out.skip(claim, "Plots", "Needs one of them")
    for variant, inputs in (("pgd", "adversarial"), ("clean", "clean")):
        claim = f"TKNP keeps growing on {inputs} inputs, at over half of its first rate"
        if "tknp" in measured:
            rate = ((curve := fifths("tknp", variant))[5] - curve[4]) / curve[1]
            out.above(claim, "Nearly linear", rate, 0.5, f"The last fifth adds {spread(rate, '.0%')} of the first")
        else:
            out.skip(claim, "Nearly linear", "Needs tknp")


def _retraining(out: Analysis, table: pd.DataFrame) -> None:
    # The mutants are of seeds that the original gets right, so it would have a head start on any other model.
    plain, mutants, pgd = (values(table, "crossed", "on_mutants", how) for how in ("no mutants", "mutants", "pgd"))
    out.rank("Retraining on mutants helps against mutants", "It helps", mutants, plain, beside=" if retrained without")
    paper = {"mnist": "9.6% to 30.5% against 0%", "svhn": "44.6% to 50.6% against at most 1.1%"}
    sides = [values(table, "crossed", "robust_accuracy", how) for how in ("pgd", "mutants")]
    out.rank("Against PGD, PGD training beats retraining on mutants", paper, sides[0], sides[1])
    paper = {"mnist": "90.5% against 90.1%, and the reverse for LeNet-1", "svhn": "81.7% against 70.7%"}
    out.rank("Against mutants, retraining on them beats PGD training", paper, mutants, pgd)
