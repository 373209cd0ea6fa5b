"""`lru`: no scores, so the oldest unprotected chunk leaves and nothing is ever recalled."""

from refimpl.policies.policy import Evidence, Policy


class Lru(Policy):
    scoring = False

    def scores(self, evidence: Evidence) -> None:
        return None
