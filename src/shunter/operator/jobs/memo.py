"""What the operator stores about a job beside its transitions, so that the next leader knows it too."""

import msgspec
from msgspec import Struct

from shunter.kube.record import JobRecord
from shunter.manifests.integrations.admitted import Merge
from shunter.model.job import Job
from shunter.model.transitions import Failure
from shunter.model.workloads import Object


class Interruption(Struct, frozen=True, omit_defaults=True):
    """A pod that was stopped before its work was done, and whose work no other pod has taken up."""

    failure: Failure
    at: float
    role: str
    exited_0: bool = False
    job: str = ""
    """The name of the batch Job that made it. Without one, it is replaced when its role has all its pods again."""
    owner: str = ""
    """The uid of that Job. A JobSet that restarts makes another of the same name."""
    index: str = ""


class PriorityEdit(Struct, frozen=True, array_like=True):
    """A priority that was set in the job's Workload. It holds until the job itself asks for another."""

    priority: int
    asked_priority: int
    asked_class: str

    def applies_to(self, asked: Job) -> bool:
        """Tell whether the job still asks for the priority that it did when the edit was made."""
        return (self.asked_priority, self.asked_class) == (asked.priority, asked.priority_class)


class Memo(Struct, omit_defaults=True, rename="camel"):
    """The `memo` of a job's record. Its field names are stored, and it must stay small."""

    suspended: bool = False
    """Whether the user suspended the job. If not, a suspended job was suspended by its ready timeout."""
    deactivated: bool = False
    """Whether the job has been suspended because its Workload of Kueue's was inactive."""
    priority: PriorityEdit | None = None

    # Of the kinds whose pods Shunter makes.
    runtime: Object | None = None
    """The TrainJob's runtime as it was when the job came, so that later edits do not reach the job."""
    job_set: str = ""
    """The uid of the adopted JobSet that is the TrainJob's first attempt."""
    queue_holds_flag: int | None = None
    """The generation at which the suspend flag was set for the queue's sake, as Kueue's users set it."""
    replaced: int = 0
    """How many failed pods of an elastic job have been made again."""
    hooks_called: bool = False
    kept: list[str] = []
    """The objects made for the job that outlive its attempts, each as KIND/NAME."""

    # Of the kinds that have a suspend flag and make their own pods.
    merge: Merge = Merge()
    """What was changed in the manifest to start the attempt. Its fields are stored among the memo's own."""
    done: dict[str, int] | None = None
    """By role, the work that was done when the job last stopped. Only then can the size that it asks for change."""
    unmended: dict[str, Interruption] = {}
    """The interrupted pods, by uid. An evicted one is gone before its job ends, so it must be remembered."""

    # Of plain pods.
    keepers: list[str] = []
    """The uids of the pods on which the group's record is written."""

    @classmethod
    def from_record(cls, record: JobRecord) -> "Memo":
        """Read the record's memo. One that is damaged reads as empty."""
        try:
            return msgspec.convert(record.memo | {"merge": record.memo}, cls)
        except msgspec.ValidationError:
            return cls()

    def as_stored(self) -> Object:
        """Return the memo as the JSON object that `JobRecord.memo` holds."""
        fields: Object = msgspec.to_builtins(self)
        merge: Object = fields.pop("merge", {})
        return merge | fields
