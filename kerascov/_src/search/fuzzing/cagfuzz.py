"""CAGFuzz (Zhang, Ren, Dai and Dong, "Coverage-Guided Adversarial Generative Fuzzing Testing")."""

from typing import Any

import numpy as np

from kerascov._src.core.errors import InputError, one_of, real_number, whole_number
from kerascov._src.measure.coverage.criterion import Criterion
from kerascov._src.measure.coverage.structural import NC
from kerascov._src.problem.threats.lp import Threat
from kerascov._src.problem.threats.space import array_bounds
from kerascov._src.search.fuzzing.base import Fuzzer
from kerascov._src.search.fuzzing.context import FuzzContext, Strategy
from kerascov._src.search.fuzzing.feedback import one_criterion
from kerascov._src.search.fuzzing.generated import GeneratorStrategy
from kerascov._src.search.fuzzing.steered import SteeredStrategy
from kerascov._src.search.generative.aeg import AEG
from kerascov._src.search.generative.features import DeepFeatureFilter

_STEERED_LIMIT = 0.1


class CAGFuzz(Fuzzer):
    """CAGFuzz (Zhang et al.): mutates images through a CycleGAN, and keeps mutants whose features match the seed's.

    The result holds the errors; its `pool` holds the correctly classified mutants that raised coverage.

    Args:
        aeg: A trained `kc.generative.AEG`. Its `space` says how the arrays relate to pixels.
        threat: Optional. Mutants are also projected into it.
        filter: What compares the features. By default `kc.generative.DeepFeatureFilter()`, which downloads VGG-19.
        steer: Search the generator's variations of each seed for failures, by the model's gradient. This is our
            extension. Without a threat, its mutants stay within a tenth of the seed's L2 norm. It does not use
            `mutants`, `noise` or `max_depth`.
        criterion: The coverage criterion that guides it, as a name or a `kc.coverage.Criterion`. By default NC at 0.1.
        reference: The inputs that the criterion learns from, if it needs ranges or surprise.
        gain: "parent" pools a mutant that covers more items than its parent, as the paper does; "suite" one that covers
            an item nothing has yet. By default "parent" for NC and "suite" for the others.
        mutants: How many to make from each parent picked, as Q(P(x) + noise). A parent's first has no noise.
        noise: The standard deviation of that noise, where images span [-1, 1].
        max_depth: The most times that one chain of mutants goes through the generator. Each trip loses detail, and
            after five the filter passes digits that no longer show their class.

    Example:
        ```python
        aeg = kc.generative.AEG((8, 8, 1))
        aeg.compile()
        aeg.fit(x_train, y_train, epochs=20)
        judge = kc.generative.DeepFeatureFilter(other_model).calibrate(x_train, y_train)
        findings = kc.fuzzing.CAGFuzz(aeg, filter=judge)(model, x, y)
        ```
    """

    needs_classes = True

    def __init__(
        self,
        aeg: AEG,
        threat: Threat | None = None,
        *,
        filter: DeepFeatureFilter | None = None,
        steer: bool = False,
        criterion: str | Criterion | None = None,
        reference: Any = None,
        gain: str | None = None,
        mutants: int = 10,
        noise: float = 0.05,
        max_depth: int = 2,
    ) -> None:
        if not isinstance(aeg, AEG):
            raise InputError(
                f"CAGFuzz needs a trained kc.generative.AEG; got {type(aeg).__name__}. To fuzz with another "
                "generator, call it from the mutator of a MutationFuzzer."
            )
        super().__init__(threat, space=aeg.space if threat is None else None)
        if not np.allclose(
            array_bounds(self.space, aeg.image_shape), array_bounds(aeg.space, aeg.image_shape), atol=1e-5
        ):
            raise InputError(f"The threat has {self.space}, but the AEG was built for {aeg.space}. Use one space.")
        self.aeg = aeg
        self.steer = bool(steer)
        if steer:
            self._relative_limit = _STEERED_LIMIT
        self.criterion = one_criterion(NC(0.1) if criterion is None else criterion, reference)
        self._reference = reference
        default = "parent" if isinstance(self.criterion, NC) else "suite"
        self.gain = one_of("gain", default if gain is None else gain, ("parent", "suite"))
        self.mutants = whole_number("mutants", mutants)
        self.noise = real_number("noise", noise, 0)
        self.max_depth = whole_number("max_depth", max_depth)
        if filter is not None and not isinstance(filter, DeepFeatureFilter):
            raise InputError(f"filter must be a kc.generative.DeepFeatureFilter; got {type(filter).__name__}.")
        self.filter = filter or DeepFeatureFilter()

    def strategy(self, context: FuzzContext) -> Strategy:
        return (SteeredStrategy if self.steer else GeneratorStrategy)(context, self, self._reference)
