"""`harden` against corruptions and against movements, judged on test images that it never saw.

python -m benchmarks.harden_images corruptions|spatial UPDATES
"""

import sys
import time

import keras

import kerascov as kc
from benchmarks import shared
from benchmarks.corruption_screening import SEEN


def corruptions(updates: int) -> None:
    model, (x, y), test = shared.resnet20(), shared.cifar10("train"), shared.cifar10()
    threat = kc.threats.Corruptions(SEEN, space=shared.CIFAR_SPACE)
    done = timed_hardening(model, (x[100:], y[100:]), (x[:100], y[:100]), threat, updates)
    for name, one in (("before", model), ("after", done.model)):
        clean = (one.predict(test[0], batch_size=100, verbose=0).argmax(1) == test[1]).mean()
        table = kc.sweep(one, test[0][:500], test[1][:500], threat.including_unseen(), seen=threat)
        print(
            f"{name}: clean {clean:.2%}; mean {table.mean_accuracy:.1%}, seen {table.seen_accuracy:.1%}, "
            f"unseen {table.unseen_accuracy:.1%}; worst case {table.robust_accuracy:.1%}",
            flush=True,
        )


def spatial(updates: int) -> None:
    model, (x, y), test = shared.deepxplore_lenet(), shared.mnist("train"), shared.mnist()
    threat = kc.threats.Spatial()
    done = timed_hardening(model, (x[100:], y[100:]), (x[:100], y[:100]), threat, updates)
    for name, one in (("before", model), ("after", done.model)):
        clean = (one.predict(test[0], batch_size=250, verbose=0).argmax(1) == test[1]).mean()
        robust = kc.evaluate(one, test[0][:1000], test[1][:1000], threat).robust_accuracy
        print(f"{name}: clean {clean:.2%}; on the full grid {robust:.1%}", flush=True)


def timed_hardening(model: keras.Model, train: tuple, validation: tuple, threat: object, updates: int) -> object:
    started = time.process_time()
    done = kc.harden(model, train, validation, threat, updates=updates, verbose=False)
    print(done.to_frame().iloc[:, :5], f"{(time.process_time() - started) / 60:.1f} minutes of CPU time", sep="\n")
    return done


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    {"corruptions": corruptions, "spatial": spatial}[sys.argv[1]](int(sys.argv[2]))
