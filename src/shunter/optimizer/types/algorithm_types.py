"""How to search, and when to stop a trial early. Fields have the names of Katib's settings; None is the default."""

from dataclasses import dataclass
from typing import ClassVar

__all__ = [
    "ASHA",
    "CMAES",
    "PBT",
    "TPE",
    "BaseAlgorithm",
    "BayesianOptimization",
    "EarlyStopping",
    "GridSearch",
    "Hyperband",
    "MedianStopping",
    "MultivariateTPE",
    "RandomSearch",
    "SobolSearch",
]


@dataclass
class BaseAlgorithm:
    algorithm_name: ClassVar[str]


@dataclass
class _Seeded(BaseAlgorithm):
    random_state: int | None = None


@dataclass
class RandomSearch(_Seeded):
    algorithm_name = "random"


@dataclass
class GridSearch(_Seeded):
    """Every combination, once. A range of floats needs a step."""

    algorithm_name = "grid"


@dataclass
class SobolSearch(_Seeded):
    algorithm_name = "sobol"


@dataclass
class TPE(_Seeded):
    algorithm_name = "tpe"
    n_startup_trials: int | None = None
    n_ei_candidates: int | None = None
    gamma: float | None = None
    prior_weight: float | None = None


@dataclass
class MultivariateTPE(TPE):
    algorithm_name = "multivariate-tpe"


@dataclass
class BayesianOptimization(_Seeded):
    algorithm_name = "bayesianoptimization"
    base_estimator: str | None = None
    n_initial_points: int | None = None
    acq_func: str | None = None
    acq_optimizer: str | None = None


@dataclass
class CMAES(_Seeded):
    algorithm_name = "cmaes"
    sigma: float | None = None
    restart_strategy: str | None = None


@dataclass
class Hyperband(BaseAlgorithm):
    """The parameter `resource_name` is given each trial's budget, of which `r_l` is the largest."""

    algorithm_name = "hyperband"
    resource_name: str
    r_l: float
    eta: float | None = None
    random_state: int | None = None


@dataclass
class PBT(_Seeded):
    """Each trial finds its parent's checkpoints in $SHUNTER_CHECKPOINT_DIR."""

    algorithm_name = "pbt"
    n_population: int | None = None
    truncation_threshold: float | None = None
    resample_probability: float | None = None


@dataclass
class EarlyStopping:
    """A step is one value of the objective."""

    algorithm_name: ClassVar[str]


@dataclass
class MedianStopping(EarlyStopping):
    algorithm_name = "medianstop"
    min_trials_required: int | None = None
    start_step: int | None = None


@dataclass
class ASHA(EarlyStopping):
    algorithm_name = "asha"
    min_resource: int | None = None
    reduction_factor: int | None = None
