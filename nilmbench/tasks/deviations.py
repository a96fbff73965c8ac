"""Differences between the stored data and the definition of a suite's task."""

import dataclasses

from nilmbench.data.house import get_appliance_type


@dataclasses.dataclass(frozen=True)
class Deviation:
    """A reason why results are not comparable with others on the same task."""

    text: str
    appliance: str | None = None  # None: it applies to all appliances

    def applies_to(self, appliance: str) -> bool:
        """Return whether it affects the results of `appliance`, under any of its aliases."""
        return not self.appliance or get_appliance_type(self.appliance) == get_appliance_type(appliance)
