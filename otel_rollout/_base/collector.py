"""Sets up Python's garbage collector in a process of our own that reads many rollouts."""

import gc

_OBJECTS_IN_A_BATCH = 50_000


def collect_seldom() -> None:
    """Call it after the imports, and never in a user's process."""
    # The modules live as long as the process, so the collector need not walk them again and again.
    gc.freeze()
    # A rollout's objects live until it has been dealt with, so the collector would find nothing if it looked sooner.
    gc.set_threshold(_OBJECTS_IN_A_BATCH)
