"""How the `check_` functions run Hypothesis."""

from hypothesis import HealthCheck, Phase, settings

from refimpl.support.errors import whole_number


def seeded(examples: int) -> settings:
    """The same examples every time, and no deadline, as a kernel may be compiled in the first."""
    return settings(
        max_examples=whole_number("examples", examples, least=1),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
