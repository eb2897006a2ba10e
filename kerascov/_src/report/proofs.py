"""The audit's proofs. A few survivors show whether bounds prove anything, and only then do the rest get time."""

import numpy as np

from kerascov._src.core.errors import InputError
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.report.schedule import Schedule
from kerascov._src.search.certification.certify import Prover
from kerascov._src.search.evaluation.cascade import CascadeState
from kerascov._src.search.evaluation.evaluator import Evaluator

_TRIED = 4
_TRIAL_SHARE, _SHARE = 0.04, 0.2  # of the time limit
_TRIAL_GRADIENTS = 300  # a guess, which spares a large model the attempt


def prove_survivors(evaluator: Evaluator, state: CascadeState, schedule: Schedule) -> list[str]:
    """Returns any notes. The plan's "certified" is how many survivors were given to the bounds."""
    try:
        _prove(evaluator, state, schedule)
    except InputError as error:  # the model has no bound, and nobody may have asked for one
        state.record.proved[:], evaluator.has_proofs, schedule.chosen["certified"] = False, False, 0
        return [f"Nothing could be proved. {error}"] * bool(schedule.fixed("certified"))
    return []


def _prove(evaluator: Evaluator, state: CascadeState, schedule: Schedule) -> None:
    run, fixed, rows = evaluator.run, schedule.fixed("certified"), np.flatnonzero(state.open)
    schedule.chosen["certified"] = 0
    wanted = schedule.fixed("effort") != 0 and schedule.fits(_TRIAL_SHARE, _TRIAL_GRADIENTS) if fixed is None else fixed
    if not (wanted and len(rows) and isinstance(evaluator.threat, Threat)):
        return
    prover = Prover(evaluator.problem, "auto")

    def prove(some: np.ndarray, share: float) -> None:
        with run.within(min(run.seconds / run.limit + share, 1)):
            evaluator.prove(state, prover, some)

    if fixed is None:
        safest = rows[np.argsort(state.record.loss[rows], kind="stable")[:_TRIED]]
        prove(safest, _TRIAL_SHARE)
        if not state.record.proved.any():
            evaluator.has_proofs = False
            return
    rows = rows[:fixed]
    run.say(f"Proving what bounds can of the {len(rows):,} survivors")
    schedule.chosen["certified"] = len(rows)
    prove(rows[~state.record.proved[rows]], _SHARE if fixed is None else 1)
