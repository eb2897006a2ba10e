"""Attacks, beside the bare gradient loop and other libraries."""

import keras
import numpy as np
import tensorflow as tf

import kerascov as kc
from benchmarks import peers, shared
from benchmarks.common import race, report, timed


def bare_loop(model, x, y, steps, batch_size):
    """Sign steps and a clip, with no start, no judging and no checks."""
    logits = shared.logits_of(model)

    @tf.function
    def loop(x0, labels):
        x = x0
        for _ in tf.range(steps):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits(x, training=False))
            x = tf.clip_by_value(x + 0.01 * tf.sign(tape.gradient(loss, x)), x0 - 0.1, x0 + 0.1)
        return x

    return lambda: [loop(x[i : i + batch_size], y[i : i + batch_size]).numpy() for i in range(0, len(x), batch_size)]


def bench_pgd():
    """PGD with every step run, against the bare gradient loop, Foolbox and ART."""
    import foolbox
    from art.attacks.evasion import ProjectedGradientDescent

    lenet, (x, y), threat = shared.deepxplore_lenet(), shared.mnist(n=512), kc.Threat(0.1)
    for steps in (40, 10):
        attack = kc.attacks.PGD(threat, steps)
        seconds = race(
            {
                "ours": lambda a=attack: a(lenet, x[:256], y[:256]),
                "bare": bare_loop(lenet, x[:256], y[:256], steps, 256),
            },
            11,
        )
        report(f"PGD-{steps}, LeNet-5: time / bare gradient loop", seconds["ours"] / seconds["bare"], at_most=1.1)

    theirs = foolbox.attacks.LinfPGD(abs_stepsize=0.025, steps=10), peers.for_foolbox(lenet)
    art = ProjectedGradientDescent(
        peers.for_art(lenet), np.inf, 0.1, 0.025, max_iter=10, num_random_init=1, batch_size=256, verbose=False
    )
    sides = {
        "ours": lambda: attack(lenet, x, y),
        "Foolbox": lambda: theirs[0](theirs[1], tf.constant(x), tf.constant(y, tf.int64), epsilons=0.1),
        "ART": lambda: art.generate(x, y),
    }
    seconds = race(sides, 5)
    for peer in ("Foolbox", "ART"):
        report(f"PGD-10, LeNet-5: speed / {peer}", seconds[peer] / seconds["ours"], at_least=2)


def bench_pgd_resnet():
    """PGD with every step run on ResNet-20, against the bare gradient loop."""
    model, (x, y) = shared.resnet20(), shared.cifar10(n=32)
    attack = kc.attacks.PGD(kc.Threat(8, space=shared.CIFAR_SPACE), 40)
    seconds = race({"ours": lambda: attack(model, x, y), "bare": bare_loop(model, x, y, 40, 32)}, 5)
    report("PGD-40, ResNet-20: time / bare gradient loop", seconds["ours"] / seconds["bare"], at_most=1.1)


def compare(name, model, x, y, eps):
    from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

    threat, logits, figures = kc.Threat(eps), shared.logits_of(model), {}
    attack = kc.attacks.PGD(threat, 40, eps / 10, random_start=False)

    def ours():
        figures["ours"] = kc.evaluate(model, x, y, threat, [attack]).robust_accuracy

    def theirs():
        options = {"clip_min": 0.0, "clip_max": 1.0, "sanity_checks": False}
        found = [
            projected_gradient_descent(logits, x[i : i + 256], eps, eps / 10, 40, np.inf, y=y[i : i + 256], **options)
            for i in range(0, len(x), 256)
        ]
        figures["CleverHans"] = np.mean(peers.correct(model, np.concatenate(found), y) & peers.correct(model, x, y))

    seconds = race({"ours": ours, "CleverHans": theirs}, 3)
    note = ", ".join(f"{side} {figure:.1%}" for side, figure in figures.items())
    report(f"{name}, L∞ {eps}: speed / CleverHans", seconds["CleverHans"] / seconds["ours"], at_least=5, note=note)


def bench_pgd_accuracy():
    """Robust accuracy of an undefended model by PGD-40, against CleverHans."""
    (x, y), (x_test, y_test) = kc.zoo.fashion_mnist_sample()
    keras.utils.set_random_seed(0)
    model = kc.zoo.lenet(5)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(x, y, epochs=10, verbose=0)
    compare("Fashion-MNIST LeNet-5", model, x_test, y_test, 0.1)
    compare("MNIST LeNet-5", shared.deepxplore_lenet(), *shared.mnist(n=1024), 0.3)


def bench_minimal():
    """C&W L2 against Foolbox, and JSMA against ART, on LeNet-5."""
    import foolbox
    from art.attacks.evasion import SaliencyMapMethod

    model, (x, y), found = shared.deepxplore_lenet(), shared.mnist(n=32), {}
    ours = kc.attacks.CW(steps=100, rounds=5, learning_rate=0.1, initial_constant=0.1, abort_early=False)
    theirs = foolbox.attacks.L2CarliniWagnerAttack(5, 100, 0.1, initial_const=0.1, abort_early=False)
    wrapped = peers.for_foolbox(model)
    sides = {
        "ours": lambda: found.update(ours=ours(model, x, y).x),
        "Foolbox": lambda: found.update(Foolbox=theirs.run(wrapped, tf.constant(x), tf.constant(y, tf.int64)).numpy()),
    }
    sides["ours"]()
    seconds = race(sides, 3, warm_up=False)
    distance = {
        side: np.median(np.where(peers.correct(model, v, y), np.inf, np.linalg.norm((v - x).reshape(32, -1), axis=1)))
        for side, v in found.items()
    }
    report("C&W, 5 rounds of 100 steps: speed / Foolbox", seconds["Foolbox"] / seconds["ours"], at_least=3)
    note = f"ours {distance['ours']:.3f}, Foolbox {distance['Foolbox']:.3f}"
    report("C&W: median L2 / Foolbox", distance["ours"] / distance["Foolbox"], at_most=1.02, note=note)

    x, y, found = x[:16], y[:16], {}
    target = np.argsort(model.predict(x, verbose=0), axis=1)[:, -2]
    art = SaliencyMapMethod(peers.for_art(model), theta=1.0, gamma=0.1, batch_size=16, verbose=False)
    sides = {
        "ours": lambda: found.update(ours=kc.attacks.JSMA()(model, x, y, target=target).x),
        "ART": lambda: found.update(ART=art.generate(x, np.eye(10)[target])),
    }
    seconds = race(sides, 3)
    note = ", ".join(f"{side} {peers.correct(model, v, target).sum()} of 16 on target" for side, v in found.items())
    report("JSMA: speed / ART", seconds["ART"] / seconds["ours"], at_least=10, note=note)


# Foolbox's name, the order of the norm, and the best of the step sizes that were tried for Foolbox.
NORMS = {"linf": ("LInf", np.inf, 10.0), "l2": ("L2", 2, 1.0), "l1": ("L1", 1, 1.0), "l0": ("L0", 0, 1.0)}


def race_in(norm, model, x, y):
    import foolbox

    (name, order, step_size), wrapped, found = NORMS[norm], peers.for_foolbox(model), {}
    theirs = getattr(foolbox.attacks, f"{name}FMNAttack")(max_stepsize=step_size)
    sides = {
        "ours": lambda: found.update(ours=kc.attacks.FMN(norm)(model, x, y).x),
        "Foolbox": lambda: found.update(Foolbox=theirs.run(wrapped, tf.constant(x), tf.constant(y, tf.int64)).numpy()),
    }
    sides["ours"]()
    seconds, distance = race(sides, 3, warm_up=False), {}
    for side, points in found.items():
        sizes = np.linalg.norm((points - x).reshape(len(x), -1), order, axis=1)
        distance[side] = np.median(np.where(peers.correct(model, points, y), np.inf, sizes))
    report(f"FMN in {norm}: speed / Foolbox", seconds["Foolbox"] / seconds["ours"], at_least=3)
    note = f"ours {distance['ours']:.4g}, Foolbox {distance['Foolbox']:.4g}"
    report(f"FMN in {norm}: median distance / Foolbox", distance["ours"] / distance["Foolbox"], at_most=1.02, note=note)


def bench_fmn():
    """FMN against Foolbox's, each with its default number of steps, on LeNet-5 and 64 MNIST images."""
    model = shared.deepxplore_lenet()
    for norm in NORMS:
        race_in(norm, model, *shared.mnist(n=64))


THREAT = kc.Threat(0.3)


def art(model, x, y):
    from art.attacks.evasion import AutoProjectedGradientDescent, SquareAttack

    np.random.seed(0)
    classifier, common = peers.for_art(model), {"eps": 0.3, "batch_size": 256, "verbose": False}
    attacks = [
        AutoProjectedGradientDescent(classifier, eps_step=0.6, max_iter=100, nb_random_init=1, loss_type=loss, **common)
        for loss in ("cross_entropy", "difference_logits_ratio")
    ]
    standing = np.flatnonzero(peers.correct(model, x, y))
    for attack in [*attacks, SquareAttack(classifier, max_iter=1000, **common)]:
        standing = standing[peers.correct(model, attack.generate(x[standing], np.eye(10)[y[standing]]), y[standing])]
    return len(standing) / len(x)


def bench_cascade(images=64):
    """APGD-CE 100, APGD-DLR 100 and Square 1,000 on the robust CNN at L∞ 0.3, against ART."""
    model, (x, y) = shared.robust_cnn(), shared.mnist(n=images)
    attacks = [kc.attacks.APGD(THREAT), kc.attacks.APGD(THREAT, loss="dlr"), kc.attacks.Square(THREAT, 1000)]
    ours, result = timed(lambda: kc.evaluate(model, x, y, THREAT, attacks))
    theirs, figure = timed(lambda: art(model, x, y))
    note = f"ours {result.robust_accuracy:.1%} in {ours:.0f} s, ART {figure:.1%} in {theirs:.0f} s"
    report(f"Robust CNN, {images} images, ART's budget: speed / ART", theirs / ours, at_least=4, note=note)


def long_standard(images, path=None, eps=0.3):
    """The default cascade, and its long attacks on every survivor, on the robust CNN or on another MNIST model."""
    model, threat = kc.load_model(path) if path else shared.robust_cnn(), kc.Threat(float(eps))
    x, y = shared.mnist(n=images)
    x = x.reshape(-1, *model.input_shape[1:])
    gradients = kc.attacks.PGD(threat, 10), kc.attacks.APGD(threat), kc.attacks.APGD(threat, loss="targeted")
    search = kc.attacks.Square if x.ndim == 4 else kc.attacks.RandomSearch
    seconds = []
    for attacks in ("standard", [*gradients, search(threat, rescale=False)]):
        taken, result = timed(lambda attacks=attacks: kc.evaluate(model, x, y, threat, attacks, checks=True))
        print(result, result.to_frame().to_string(), f"First 200: {result.robust[:200].mean():.1%}", sep="\n")
        seconds.append(taken)
    note = "{:.0f} s against {:.0f} s".format(*seconds)
    report("Nearest first: speed / long attacks on every survivor", seconds[1] / seconds[0], at_least=2, note=note)


def compare_clever(name, model, x, batches, samples, batch_size, rounds, space=None):
    logits, points = shared.logits_of(model), np.repeat(x[:1], batch_size, axis=0)

    @tf.function
    def gradients(x):
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(x)
            z = logits(x, training=False)
            gaps = [z[:, 0] - z[:, rival] for rival in range(1, 10)]
        return [tape.gradient(gap, x) for gap in gaps]

    sides = {
        "ours": lambda: kc.metrics.clever(model, x, norm="l2", batches=batches, samples=samples, space=space),
        "bare": lambda: [gradients(points)[0].numpy() for _ in range(len(x) * batches * samples // batch_size)],
    }
    seconds = race(sides, rounds)
    report(
        f"CLEVER, {name}, {batches}×{samples}: time / bare gradients", seconds["ours"] / seconds["bare"], at_most=1.2
    )


def bench_clever():
    """CLEVER, with its sampling and Weibull fits, against the gradients that it needs."""
    compare_clever("LeNet-5", shared.deepxplore_lenet(), shared.mnist(n=1)[0], 50, 128, 256, 5)
    compare_clever("ResNet-20", shared.resnet20(), shared.cifar10(n=1)[0], 10, 32, 64, 3, shared.CIFAR_SPACE)
