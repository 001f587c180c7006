# What `kubectl explain` says of each kind's fields. Each entry is PATH: TYPE DESCRIPTION, with the path under `spec`.
# The key of a table may name several kinds. A field that is not listed is still accepted.

PyTorchJob TFJob XGBoostJob JAXJob PaddleJob MXJob MPIJob:
  runPolicy: object How the job is retried, limited, paused and cleaned up.
  runPolicy.backoffLimit: integer How many restarts are allowed.
  runPolicy.activeDeadlineSeconds: integer The limit on the job's time, summed over its attempts. Time in the queue does not count.
  runPolicy.suspend: boolean Stops the job and frees its resources. A new job with a queue label only waits for its queue.
  runPolicy.cleanPodPolicy: string Which pods are deleted when the job ends. One of None, Running and All.
  runPolicy.ttlSecondsAfterFinished: integer How long after it ends the job is deleted.
  runPolicy.schedulingPolicy: object The settings for the job's PodGroup, if the operator uses a gang scheduler.
  runPolicy.managedBy: string The controller that runs the job. Shunter leaves a job of MultiKueue's alone.
PyTorchJob:
  pytorchReplicaSpecs: object The replicas, restartPolicy and pod template of Master and of Worker.
  nprocPerNode: string How many processes torchrun starts in each pod. It is a number in quotes, or auto, cpu or gpu.
  elasticPolicy: object Lets the job run with any number of Workers from minReplicas to maxReplicas.
TFJob:
  tfReplicaSpecs: object The replicas, restartPolicy and pod template of Chief, PS, Worker and Evaluator.
  successPolicy: string With AllWorkers, a job with no Chief is complete when all Workers are, and not when the first is.
  enableDynamicWorker: boolean Replaces a failed Worker while the others keep running.
XGBoostJob:
  xgbReplicaSpecs: object The replicas, restartPolicy and pod template of Master and of Worker.
JAXJob:
  jaxReplicaSpecs: object The replicas, restartPolicy and pod template of Worker.
PaddleJob:
  paddleReplicaSpecs: object The replicas, restartPolicy and pod template of Master and of Worker.
MXJob:
  mxReplicaSpecs: object The replicas, restartPolicy and pod template of Scheduler, Server, Worker and the tuner's types.
  jobMode: string MXTrain or MXTune.
MPIJob:
  mpiReplicaSpecs: object The replicas, restartPolicy and pod template of Launcher and of Worker.
  slotsPerWorker: integer How many ranks each Worker runs.
  mainContainer: string The Worker's container that the launcher enters. It is only for v1.
  mpiImplementation: string OpenMPI, Intel or MPICH. It is only for v2beta1.
  sshAuthMountPath: string Where the job's SSH key is mounted. It marks the job as one of v2beta1.
  launcherCreationPolicy: string AtStartup, or WaitForWorkersReady to wait for readiness probes. It is only for v2beta1.
  runLauncherAsWorker: boolean Lets the launcher run ranks too. It is only for v2beta1.

TrainJob:
  runtimeRef: object The runtime that the job starts from.
  runtimeRef.name: string The runtime's name, such as torch-distributed.
  runtimeRef.kind: string ClusterTrainingRuntime, or TrainingRuntime for one in the job's namespace.
  runtimeRef.apiGroup: string The runtime's API group.
  trainer: object The image, command, args, env, numNodes, numProcPerNode and resourcesPerNode of the training pods.
  initializer: object The dataset and the model to download before training starts.
  runtimePatches: array Changes to the runtime's pods, such as volumes or a node selector.
  suspend: boolean Stops the job and frees its resources. A new job with a queue label only waits for its queue.
  activeDeadlineSeconds: integer The limit on the job's time.
  managedBy: string The controller that runs the job. Shunter leaves a job of MultiKueue's alone.
TrainingRuntime ClusterTrainingRuntime:
  mlPolicy: object The framework, such as torch or mpi, and how many nodes it uses.
  mlPolicy.numNodes: integer How many training pods a job has, unless it says otherwise.
  podGroupPolicy: object The settings for the job's PodGroup, if the operator uses a gang scheduler.
  template: object The job's pods, written as a JobSet.

Experiment:
  objective: object The metric to maximize or minimize, and the goal at which to stop.
  algorithm: object The search algorithm's name and settings.
  parameters: array The hyperparameters, each with its type and its range or choices.
  trialTemplate: object The job that each trial runs, and where the hyperparameters go in it.
  earlyStopping: object The rule that stops poor trials before they end.
  metricsCollectorSpec: object Where a trial's metrics are read from. By default that is its output.
  parallelTrialCount: integer How many trials run at once.
  maxTrialCount: integer After how many trials the search ends.
  maxFailedTrialCount: integer How many failed trials it takes to fail the search.
  resumePolicy: string Whether a search that has ended can go on when maxTrialCount is raised.
Trial:
  parameterAssignments: array The value of each hyperparameter.
  objective: object The metric that the trial is judged by.
  runSpec: object The job that the trial runs.

ClusterQueue Cohort:
  resourceGroups: array The quota. Each group lists resources, and the flavors that give each of them a nominalQuota.
ClusterQueue Cohort LocalQueue:
  fairSharing: object The weight with which it shares spare quota. A greater weight gets more.
ClusterQueue LocalQueue:
  stopPolicy: string With Hold it admits no more jobs, and with HoldAndDrain it also stops those that run.
ClusterQueue:
  cohortName: string The Cohort within which it lends and borrows quota. In v1beta1 the field is named cohort.
  namespaceSelector: object The namespaces whose jobs it admits. An empty selector matches all, and an absent one none.
  queueingStrategy: string With StrictFIFO a job that does not fit holds up later ones, and with BestEffortFIFO it does not.
  preemption: object Which running jobs may be stopped to make room for one of its own.
  flavorFungibility: object Whether to try the next flavor before borrowing or preempting in this one.
  admissionChecksStrategy: object The AdmissionChecks that a job must pass once it has its quota, each for all flavors or for some.
  admissionScope: object Orders jobs by how much their LocalQueues have used.
LocalQueue:
  clusterQueue: string The ClusterQueue whose quota its jobs use.
Cohort:
  parentName: string The Cohort that this one is part of.
ResourceFlavor:
  nodeLabels: object The labels of its nodes. Its jobs' pods get them as a node selector.
  nodeTaints: array The taints that a job must tolerate to get this flavor.
  tolerations: array The tolerations that are added to its jobs' pods.
  topologyName: string The Topology that says how near its nodes are to one another.
Topology:
  levels: array The nodeLabel of each level, from the widest, such as a zone, to the narrowest, such as a host.
AdmissionCheck:
  controllerName: string The controller that answers the check. Shunter itself is kueue.x-k8s.io/provisioning-request.
  parameters: object The apiGroup, kind and name of the controller's settings, such as a ProvisioningRequestConfig.
ProvisioningRequestConfig:
  provisioningClassName: string How the autoscaler is to provide the nodes, such as best-effort-atomic-scale-up.autoscaling.x-k8s.io.
  parameters: object The settings of that class. A job adds to them with annotations that start with provreq.kueue.x-k8s.io/.
  retryStrategy: object How often, and after what delay, a request that has failed is made again.
  podSetUpdates: object The node selector that pods get from the details in the autoscaler's answer.
  podSetMergePolicy: string Which roles are asked for as one. IdenticalPodTemplates or IdenticalWorkloadSchedulingRequirements.
Workload:
  active: boolean Set it to false to suspend the job, and to true to resume it.
  priority: integer The job's priority. A value that is set here holds until the job itself asks for another.
  queueName: string The job's LocalQueue.
  podSets: array The count and the pod template of each of the job's roles.
