"""Does retraining LeNet-5 on steered CAGFuzz's cases help more than as many PGD cases, noisy copies or plain seeds?"""

import keras
import numpy as np

import kerascov as kc
from benchmarks import fuzzing_setups as setups
from benchmarks.bench_cagfuzz import failures, first_of_each_seed

SEEDS, REPLAYED, EPOCHS, REPEATS = 600, 2000, 4, 3


def main() -> None:
    setup, figures = setups.mnist(), {}
    model, threat, (x, y), test = setup.model, setup.threat, setup.load("train"), setup.load("test")
    start, corruptions = model.get_weights(), kc.threats.Corruptions(severities=(3, 5))
    model.compile(keras.optimizers.Adam(3e-4), "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_variables)
    fresh = [variable.numpy() for variable in model.optimizer.variables]

    def score(name: str) -> None:
        clean = np.mean(model.predict(test[0], batch_size=250, verbose=0).argmax(1) == test[1])
        corrupted = kc.sweep(model, test[0][:1000], test[1][:1000], corruptions).mean_accuracy
        figures.setdefault(name, []).append((100 * clean, 100 * corrupted))

    score("no retraining")
    for repeat in range(REPEATS):
        model.set_weights(start)
        rows = np.random.default_rng(repeat).permutation(len(x))
        seeds, replayed = (x[rows[:SEEDS]], y[rows[:SEEDS]]), rows[-REPLAYED:]
        added = {name: first_of_each_seed(failures(setup, threat, *seeds, name)) for name in ("steered", "PGD")}
        added |= {"noisy copies": (threat.sample(seeds[0], seed=repeat), seeds[1]), "plain seeds": seeds}
        count = min(len(labels) for _, labels in added.values())
        print(f"Repeat {repeat}: {count} cases of each kind, beside {REPLAYED:,} training images", flush=True)
        for name, (cases, labels) in added.items():
            model.set_weights(start)
            model.optimizer.set_weights(fresh)
            keras.utils.set_random_seed(repeat)
            data = np.concatenate([x[replayed], cases[:count]]), np.concatenate([y[replayed], labels[:count]])
            model.fit(*data, batch_size=50, epochs=EPOCHS, verbose=0)
            score(name)
    print("Accuracy in %, for each repeat")
    for name, runs in figures.items():
        clean, corrupted = (" ".join(f"{one:.2f}" for one in column) for column in zip(*runs, strict=True))
        print(f"{name:<14} clean {clean}   corrupted {corrupted}")
