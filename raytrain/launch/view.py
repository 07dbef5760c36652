"""What a submission tells whoever is watching."""

from raytrain.config.plan import Plan
from raytrain.runs.folder import RunFolder


class View:
    """Shows nothing. A terminal overrides these."""

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        pass

    def planned(self, plan: Plan) -> None:
        pass

    def started(self, run: RunFolder, step: int) -> None:
        """The workers are ready to take the step after `step`."""

    def metrics(self, step: int, values: dict[str, float]) -> None:
        pass
