"""CAGFuzz's errors per 2,000 mutants, beside the paper's figure and beside noise of the same size."""

import numpy as np

import kerascov as kc
from benchmarks import fuzzing_setups as setups

MUTANTS = 2000


def measure(setup: setups.Setup, published: int) -> None:
    model, aeg, judge, top = setup.model, setup.aeg(), setup.filter(), setup.space.bounds[1]
    x, y = setup.seeds(MUTANTS)
    images = setup.space.to_images(x)
    error = np.abs(setup.space.to_images(aeg.predict(x, verbose=0)) - images)
    print(f"{setup.name}: the paper reports {published} errors per {MUTANTS:,} mutants")
    lengths = np.linalg.norm(error.reshape(len(x), -1), axis=1)
    print(f"  AEG reconstruction error: mean {error.mean():.4f}, median L2 {np.median(lengths):.2f}")
    print(f"  filter: threshold {judge.threshold:.3f}, passes {judge.pass_rate(x, y):.1%} of mixed test pairs")
    unfiltered = kc.generative.DeepFeatureFilter(judge.extractor, threshold=-1)
    runs = {
        "one mutant of each seed, unfiltered": (
            kc.fuzzing.CAGFuzz(aeg, filter=unfiltered, mutants=1),
            MUTANTS,
        ),
        "one mutant of each seed, filtered": (kc.fuzzing.CAGFuzz(aeg, filter=judge, mutants=1), MUTANTS),
        "the default loop, 20 mutants of 100 seeds": (kc.fuzzing.CAGFuzz(aeg, filter=judge), MUTANTS // 20),
    }
    for label, (fuzzer, count) in runs.items():
        cases = fuzzer(model, x[:count], y[:count], budget=MUTANTS, verbose=False)
        if not len(cases):
            print(f"  {label}: no errors")
            continue
        size = float(np.median(cases.l2))
        noise = kc.fuzzing.RandomNoise(kc.Threat(size, "l2", space=setup.space))
        baseline = noise(model, x[:count], y[:count], budget=MUTANTS, verbose=False)
        print(
            f"  {label}: {len(cases)} errors from {cases.seeds['failing']} seeds at median L2 "
            f"{size / top:.2f}; noise of that L2: {len(baseline)} from {baseline.seeds['failing']}",
            flush=True,
        )
        if fuzzer.filter is judge:
            cases.plot().savefig(setups.FOLDER / f"{setup.name}_CAGFuzz_{count}_seeds.png")


def main() -> None:
    measure(setups.mnist(), 894)
    measure(setups.cifar10(), 284)
