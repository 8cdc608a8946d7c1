"""What preflight found."""

from dataclasses import dataclass, field

from regraft.core.errors import InputError, UsageError
from regraft.core.findings import Finding
from regraft.core.formatting import counted
from regraft.train.launch.job import Batch


@dataclass
class Report:
    batch: Batch  # The batch to start with: as configured, as tuned, or as the run last had it.
    findings: list[Finding] = field(default_factory=list)
    predicted: dict[str, int] = field(default_factory=dict)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    def raise_if_failed(self, *, listing: bool = True) -> None:
        if errors := self.errors:
            kind = UsageError if any(error.check == "config" for error in errors) else InputError
            headline = f"preflight found {counted(len(errors), 'error')}"
            raise kind("\n  ".join([f"{headline}:", *map(str, errors)]) if listing else headline)
