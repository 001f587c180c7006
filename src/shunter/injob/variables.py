"""The names of the environment variables that Shunter gives a job."""

JOB = "SHUNTER_JOB"
ATTEMPT = "SHUNTER_ATTEMPT"
STEP = "SHUNTER_STEP"
CHECKPOINT_DIR = "SHUNTER_CHECKPOINT_DIR"
AFTER_DIRS = "SHUNTER_AFTER_DIRS"
"""The checkpoint folders of the jobs that this one ran after, with `:` between them."""
EVENT = "SHUNTER_EVENT"
"""How the job ended, as JSON. Only its hooks get it."""
GPU_MEMORY = "SHUNTER_GPU_MEMORY"
TRACEPARENT = "TRACEPARENT"
TRACESTATE = "TRACESTATE"

STUDY = "SHUNTER_STUDY"
TRIAL = "SHUNTER_TRIAL"
KATIB_TRIAL = "KATIB_TRIAL_NAME"
PARAMETERS = "SHUNTER_PARAMETERS"
"""A trial's parameters, as a JSON object."""
METRIC_NAMES = "SHUNTER_METRIC_NAMES"
"""The study's metrics, with `;` between them and the objective first."""
OBJECTIVE_TYPE = "SHUNTER_OBJECTIVE_TYPE"
DB_MANAGER = "SHUNTER_DB_MANAGER"
METRICS_PATH = "SHUNTER_METRICS_PATH"
METRICS_PORT = "SHUNTER_METRICS_PORT"
METRICS_FORMAT = "SHUNTER_METRICS_FORMAT"
METRICS_FILTERS = "SHUNTER_METRICS_FILTERS"
"""The patterns as a JSON list, since a pattern may hold any separator."""

DATASET_PATH = "/workspace/dataset"
MODEL_PATH = "/workspace/model"
"""Where Kubeflow's initializers leave what they fetch."""
DATASET_FOLDER = "SHUNTER_DATASET_PATH"
MODEL_FOLDER = "SHUNTER_MODEL_PATH"
"""These hold the paths at which Shunter's initializers have left the files, on one machine."""

# Private: these may change in any release.
FUNCTION_FILE = "_SHUNTER_FUNCTION"
TUNED = "_SHUNTER_TUNED"
"""Set if the function takes `PARAMETERS` as arguments."""
REPORTS_FILE = "_SHUNTER_REPORTS"
SPANS_FILE = "_SHUNTER_SPANS"
STEP_MARK = "_SHUNTER_MARK"
SERVICE_MARK = "_SHUNTER_SERVICE"
"""Marks the daemon and the supervisors of one home, and never a job."""
TRACER = "_SHUNTER_TRACER"
"""The supervisor's pid, where Yama needs the job's processes to name it."""
STARTUP = "_SHUNTER_STARTUP"
"""The folder of the start-up hook."""
RANK_PIPES = "_SHUNTER_RANK_PIPES"
"""Where a rank that the job has started itself sends its output pipes."""
CARDS = "_SHUNTER_CARDS"
"""The ids of the step's cards, as first given in CUDA_VISIBLE_DEVICES."""
CARD_UUIDS = "_SHUNTER_CARD_UUIDS"
"""Their UUIDs in the same order, where those ids are indices that stand for UUIDs."""
CAUSE_FILE = "_SHUNTER_CAUSE"
"""Where a program of ours tells its supervisor, in one line, why it fails."""
TERMINATION_LOG = "_SHUNTER_TERMINATION_LOG"
PACKAGES = "_SHUNTER_PACKAGES"
"""What a pod installs, as JSON, if that holds a credential and so cannot be in the parcel."""
WEBHOOK = "_SHUNTER_WEBHOOK"
ON_END = "_SHUNTER_ON_END"
"""The command of a pod's hook, as JSON. Like the webhook's URL, it is kept in a Secret."""
HOOK = "_SHUNTER_HOOK"
"""Makes a pod's launcher call the job's hook of this kind, in place of running the job."""
PARCEL = "_SHUNTER_PARCEL_"
"""The start of the names of the numbered variables that carry the files that a pod is sent."""

OF_A_TRIAL = (STUDY, TRIAL, KATIB_TRIAL, PARAMETERS, METRICS_PATH, METRICS_PORT, DB_MANAGER, TUNED)
"""The variables that only a trial has. A job that a trial submits does not inherit them."""
ALL = (
    JOB,
    ATTEMPT,
    STEP,
    CHECKPOINT_DIR,
    AFTER_DIRS,
    HOOK,
    GPU_MEMORY,
    DATASET_FOLDER,
    MODEL_FOLDER,
    TRACEPARENT,
    TRACESTATE,
    FUNCTION_FILE,
    REPORTS_FILE,
    SPANS_FILE,
    STEP_MARK,
    SERVICE_MARK,
    TRACER,
    CARDS,
    CARD_UUIDS,
    RANK_PIPES,
    CAUSE_FILE,
)
