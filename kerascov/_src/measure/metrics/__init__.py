"""DeepSec's attack and defence metrics, the global Lipschitz bound, and CLEVER."""
