"""The conditions on which `kerascov audit` exits with 1."""

import math

from kerascov._src.report import weak_classes
from kerascov._src.report.result import Audit


def failures(audit: Audit, least_robust: float | None, least_of_a_class: float | None, if_worse: bool) -> list[str]:
    """A sentence for each condition that the audit fails."""
    found, classes = [], audit.to_dict()["classes"]
    if least_robust is not None and math.isnan(audit.robust_accuracy):
        found.append("the attacks decided no input, so robust accuracy is unknown.")
    elif least_robust is not None and audit.robust_accuracy < least_robust:
        found.append(f"robust accuracy is {audit.robust_accuracy:.1%}, below {least_robust:.1%}.")
    # An average must not carry a model that has given a class up.
    least = (least_robust or 0) if least_of_a_class is None else least_of_a_class
    low = weak_classes.below(classes, least)
    for row in (low if least_of_a_class is not None else [one for one in weak_classes.missed(classes) if one in low])[
        :5
    ]:
        found.append(
            f"the class {row['name']!r} has {row['clean']:.1%} of {row['inputs']:,} clean inputs right, below "
            f"{least:.1%}.{' --min-class-accuracy sets another limit for classes.' * (least_of_a_class is None)}"
        )
    return found + ["the model is worse than before."] * bool(if_worse and audit.worse)
