"""Which parts of an input matter: the share of right answers that each can undo alone, within its budget."""

import numpy as np

from kerascov._src.core.context import Cost
from kerascov._src.problem.threats.base import QUICK
from kerascov._src.report.sections import Section
from kerascov._src.search.evaluation.cascade import CascadeState, Stage, planned
from kerascov._src.search.evaluation.evaluator import Evaluator

_INPUTS, _SHARE, _SALT = 300, 0.25, 500


def ranked_features(evaluator: Evaluator, state: CascadeState) -> tuple[list[Section], list[str]]:
    """(a row for each, worst first; a note if time ran out). What is broken here counts in `state` too."""
    threat, run = evaluator.threat, evaluator.run
    rows, masks, ranked = np.flatnonzero(~state.batch.wrong)[:_INPUTS], threat.features(), []
    end = run.seconds + _SHARE * run.limit
    for name, mask in masks.items() if len(rows) else ():
        alone = CascadeState(state.batch.take(rows, free=np.tile(mask, (len(rows), 1))))
        stage = alone.attack(planned(QUICK, threat, alone.batch)[0].attack, np.arange(len(rows)), _SALT)
        new = alone.record.broken & ~state.record.broken[rows]
        state.record.x[rows[new]], state.record.broken[rows[new]] = alone.record.x[new], True
        run.spend(stage.cost)
        if new.any():
            evaluator.add(Stage("One column at a time", False, len(rows), int(new.sum()), Cost()))
        if alone.undecided.any():
            break
        ranked.append({"feature": name, "undone": alone.record.broken.mean(), "inputs": len(rows)})
        if run.seconds > end:
            break
    left = len(masks) - len(ranked) if len(rows) else 0
    notes = [f"There was too little time to rank the last {left:,} columns. Allow more time to see them."] * bool(left)
    return sorted(ranked, key=lambda row: -row["undone"]), notes
