"""`kerascov harden`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from kerascov._src.cli import console, paths
from kerascov._src.cli.options import (
    AsJson,
    DataOptions,
    DataPath,
    Eps,
    ModelFile,
    Norm,
    Seed,
    TaskOptions,
    ThreatOptions,
    TimeLimit,
)

_VALIDATION = 1000


def _worst_class(done: Any) -> list[str]:
    if not done.per_class:
        return []
    return [f"the worst class, {done.worst_class}, has {done.per_class[done.worst_class][0]:.0%} clean"]


def harden(
    model: ModelFile,
    data: DataPath,
    reading: DataOptions,
    judging: TaskOptions,
    changing: ThreatOptions,
    threat: Annotated[
        Literal["linf", "l2", "corruptions", "spatial", "occlusion", "table", "text"] | None,
        typer.Option(
            help="What to harden against.", show_default="table or text if the model takes those, else that of --norm"
        ),
    ] = None,
    eps: Eps = None,
    norm: Norm = "linf",
    out: Annotated[Path, typer.Option(help="For the hardened copy."), paths.Output(".keras")] = Path("hardened.keras"),
    validation: Annotated[
        Path | None, typer.Option(help="By default a tenth of DATA is held out, 1,000 at most.")
    ] = None,
    target: Annotated[float | None, typer.Option(min=0, max=1, help="Stop at this robust accuracy.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Of generating, selecting and retraining.")] = 4,
    updates: Annotated[int | None, typer.Option(min=1, help="Batches of 50 per round.")] = None,
    clipped: Annotated[bool, typer.Option("--clipped", help="Select by the clipped FOL of RobOT's paper.")] = False,
    max_clean_drop: Annotated[float, typer.Option(min=0, max=1, help="The clean accuracy that may be lost.")] = 0.15,
    max_class_drop: Annotated[
        float | None, typer.Option(min=0, max=1, help="What any class may lose of it.", show_default="0.1")
    ] = None,
    balanced: Annotated[bool, typer.Option("--balanced", help="Weigh all classes alike, however rare.")] = False,
    certified: Annotated[bool, typer.Option("--certified", help="Train on bounds, for kerascov certify.")] = False,
    checkpoint: Annotated[
        Path | None, typer.Option(help="An .npz written each round, to resume from."), paths.Output(".npz")
    ] = None,
    time_limit: TimeLimit = None,
    seed: Seed = 0,
    as_json: AsJson = False,
) -> None:
    """Retrain a copy of the model against fresh attacks. Of split DATA, only the training part is used."""
    name = changing.only_threat(threat, eps)
    console.load_backend_quietly()
    import numpy as np

    from kerascov._src.cli.inputs import TEST_FIRST, TRAIN_FIRST, Preprocessor, part
    from kerascov._src.cli.tasks import metrics_in_words
    from kerascov._src.cli.threats import prepare, threat_named
    from kerascov._src.core.storage import atomic
    from kerascov._src.problem.checks import refuse_black_box
    from kerascov._src.train.harden import harden as hardened

    preprocessor = Preprocessor(model, reading, seed, task=judging)
    refuse_black_box(preprocessor.model, "harden", "weights")
    name = name or preprocessor.records.threat or norm
    changing.check_used([name], eps)
    prepare([name], preprocessor)
    train = whole = preprocessor.labelled(data, TRAIN_FIRST)
    if validation is None:
        rows = np.random.default_rng(seed).permutation(len(train.x))
        held_out, train = (part(train, some) for some in np.split(rows, [np.clip(len(rows) // 10, 1, _VALIDATION)]))
        if preprocessor.records.text:  # messages repeat, and one that was trained on would flatter the figures
            seen = set(held_out.x)
            fresh = np.flatnonzero([text not in seen for text in train.x])
            train = part(train, fresh) if len(fresh) else train
    else:
        held_out = preprocessor.labelled(validation, TEST_FIRST, extra=True)
    done = hardened(
        preprocessor.model,
        (train.x, train.y),
        (held_out.x, held_out.y),
        threat_named(name, preprocessor, changing, whole.x, eps),
        target,
        clipped=clipped,
        rounds=rounds,
        updates=updates,
        max_clean_drop=max_clean_drop,
        time_limit=time_limit or None,
        checkpoint=checkpoint,
        seed=seed,
        class_weight="balanced" if balanced else None,
        retraining="certified" if certified else "adversarial",
        **({} if max_class_drop is None else {"max_class_drop": max_class_drop}),  # type: ignore[arg-type]
    )
    out = paths.destination(out, done.stop_reason)
    with atomic(out) as draft:
        done.model.save(draft)
    history = [
        {
            name: getattr(one, name)
            for name in ("round", "clean_accuracy", "robust_accuracy", "certified_accuracy", "metrics")
        }
        for one in done.history
    ]
    lines = [
        f"Round {one.round}: clean {one.clean_accuracy:.1%}, robust {one.robust_accuracy:.1%}"
        + ("" if one.certified_accuracy is None else f", certified {one.certified_accuracy:.1%}")
        + "".join(f"; {text}" for text in _worst_class(one) or metrics_in_words(one.metrics, "attacked"))
        for one in done.history
    ]
    swept = {}
    for when, table in (("before", done.before), ("after", done.after)):
        if table is not None:
            swept[when] = {"seen_accuracy": table.seen_accuracy, "unseen_accuracy": table.unseen_accuracy}
            unseen = "" if table.unseen_accuracy is None else f", and {table.unseen_accuracy:.1%} on the others"
            lines.append(f"Mean accuracy {when}: {table.seen_accuracy:.1%} on the kinds trained on{unseen}.")
    why = "no round was better" if len(done.history) > 1 else "no round ran"
    kept = f"round {done.best_round}" if done.best_round else f"the model as it was, since {why}"
    lines.append(f"Stopped ({done.stop_reason}), and saved {kept} to {out}.")
    lines.append(f"These figures, on {len(held_out.x):,} inputs, chose the model. Verify it with kerascov audit.")
    figures = {"out": out, "best_round": done.best_round, "stop_reason": done.stop_reason, "history": history, **swept}
    console.finish(
        as_json, {**figures, "warnings": [*preprocessor.doubts, *done.warnings]}, "\n".join(lines), done.stop_reason
    )
