"""Every gate, as a function that says whether a new model passes it."""

import functools

import numpy as np

import kerascov as kc
from tests.truth.plants import EPS, SITE

THREAT = kc.Threat(EPS)
PLAN = {"attacked": 1000, "effort": 1, "checks": 0, "curve": 0, "fuzz": 0, "certified": 0}


def held_up(report):
    assert report.verdict.startswith("It held up") == (report.status == "passed")
    return report.status == "passed"


class Gates:
    """`old` is the released model. `wrap` and `flags` tell Python and the commands how to judge the models."""

    def __init__(self, old, new, x, y, run, folder, wrap=lambda model: model, flags=()):
        self.old, self.new, self.x, self.y = wrap(old), wrap(new), x, y
        self.run, self.folder, self.flags = run, folder, [*flags, "--eps", EPS, "--bounds", "0,1"]
        self._audit = functools.cache(self._audit)
        self.classifies = y.ndim == 1
        old.save(folder / "old.keras")
        new.save(folder / "new.keras")
        np.savez(folder / "data.npz", x=x, y=y)

    def passed(self):
        """The names of the gates that let the new model through."""
        return [name for name in GATES if getattr(self, name)()]

    def _audit(self, model):
        return kc.audit(model, self.x, self.y, THREAT, slices={"site": self.x[:, SITE]}, plan=PLAN, time_limit=None)

    def _exits_well(self, command, *arguments):
        models = [self.folder / "old.keras"] * (command == "compare") + [self.folder / "new.keras"]
        code, _, err = self.run(command, *models, self.folder / "data.npz", *arguments, *self.flags)
        assert code in (None, 0, 1, 2), err
        return not code

    def compare(self):
        return kc.compare(self.old, self.new, self.x, self.y, THREAT).status == "passed"

    def assert_no_worse(self):
        try:
            kc.testing.assert_no_worse(self.old, self.new, self.x, self.y, THREAT)
        except AssertionError:
            return False
        return True

    def audit(self):
        return held_up(self._audit(self.new))

    def audit_against_audit(self):
        return self._audit(self.old).compare(self._audit(self.new)).status == "passed"

    def compare_command(self):
        return self._exits_well("compare", "--fail-if-worse")

    def minimum_command(self):
        minima = ["--min-robust-accuracy", 0.9, *["--min-class-accuracy", 0.8] * self.classifies]
        plan = ",".join(f"{part}={size}" for part, size in PLAN.items())
        return self._exits_well("audit", *minima, "--time-limit", 0, "--plan", plan)

    def saved_audit_command(self):
        self._audit(self.old).save(self.folder / "before.json")
        return self._exits_well("audit", "--compare", self.folder / "before.json", "--fail-if-worse")


GATES = sorted(name for name in vars(Gates) if not name.startswith("_") and name != "passed")
