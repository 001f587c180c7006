"""The kinds that an operator with given options deals with."""

from typing import NamedTuple

from shunter.install.crds import KUEUE, TRAINER, WORKLOAD, definitions
from shunter.kube.operator_options import Options
from shunter.manifests.integrations.frameworks import Framework, read_frameworks
from shunter.manifests.k8s.kinds import POD
from shunter.model.workloads import ApiKind


class Scope(NamedTuple):
    """The kinds that an operator handles, grouped by what it does with them."""

    training: list[ApiKind]
    """The kinds of job whose pods the operator makes."""
    frameworks: list[Framework]
    """The kinds of job that it only queues, and whose pods other controllers make."""
    queued: list[ApiKind]
    """The kinds of `frameworks`, and plain pods."""
    runtimes: list[ApiKind]
    queues: list[ApiKind]
    """Kueue's kinds, but for Workload."""
    tuning: list[ApiKind]
    """Experiment and Trial."""

    @property
    def submitted(self) -> list[ApiKind]:
        """The kinds that users submit: training jobs and Experiments."""
        return [*self.training, *self.tuning[:1]]

    @classmethod
    def of(cls, options: Options) -> "Scope":
        """Return the scope of an operator with these options."""
        defined = definitions(options)
        frameworks = [each for each in read_frameworks(options.frameworks) if options.handles(each.api.kind)]
        return cls(
            [each.api for each in defined if each.is_job],
            frameworks,
            [each.api for each in frameworks] + ([POD] if options.handles(POD.kind) else []),
            [each.api for each in defined if each.api.group == TRAINER and not each.is_job],
            [each.api for each in defined if each.api.group == KUEUE and each.api != WORKLOAD],
            [each.api for each in defined if each.is_tuning],
        )
