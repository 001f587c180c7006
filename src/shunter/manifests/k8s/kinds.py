"""Names Kubernetes' own kinds that more than one part of Shunter reads or makes."""

from shunter.model.workloads import ApiKind

_ADMISSION, _RBAC = "admissionregistration.k8s.io", "rbac.authorization.k8s.io"

CRD = ApiKind("apiextensions.k8s.io", "v1", "CustomResourceDefinition", "customresourcedefinitions", False)
NAMESPACE = ApiKind("", "v1", "Namespace", "namespaces", False)
NODE = ApiKind("", "v1", "Node", "nodes", False)
POD = ApiKind("", "v1", "Pod", "pods")
POD_TEMPLATE = ApiKind("", "v1", "PodTemplate", "podtemplates")
PRIORITY_CLASS = ApiKind("scheduling.k8s.io", "v1", "PriorityClass", "priorityclasses", False)
PROVISIONING_REQUEST = ApiKind("autoscaling.x-k8s.io", "v1", "ProvisioningRequest", "provisioningrequests")
EVENT = ApiKind("", "v1", "Event", "events")
VOLUME_CLAIM = ApiKind("", "v1", "PersistentVolumeClaim", "persistentvolumeclaims")
SERVICE_ACCOUNT = ApiKind("", "v1", "ServiceAccount", "serviceaccounts")
SECRET = ApiKind("", "v1", "Secret", "secrets")
CONFIG_MAP = ApiKind("", "v1", "ConfigMap", "configmaps")
LIMIT_RANGE = ApiKind("", "v1", "LimitRange", "limitranges")
RUNTIME_CLASS = ApiKind("node.k8s.io", "v1", "RuntimeClass", "runtimeclasses", False)
SERVICE = ApiKind("", "v1", "Service", "services")
ENDPOINT_SLICE = ApiKind("discovery.k8s.io", "v1", "EndpointSlice", "endpointslices")
DEPLOYMENT = ApiKind("apps", "v1", "Deployment", "deployments")
STATEFUL_SET = ApiKind("apps", "v1", "StatefulSet", "statefulsets")
LEADER_WORKER_SET = ApiKind("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet", "leaderworkersets")
DEVICE_CLASS = ApiKind("resource.k8s.io", "v1", "DeviceClass", "deviceclasses", False)
DISRUPTION_BUDGET = ApiKind("policy", "v1", "PodDisruptionBudget", "poddisruptionbudgets")
LEASE = ApiKind("coordination.k8s.io", "v1", "Lease", "leases")
ROLE = ApiKind(_RBAC, "v1", "Role", "roles")
ROLE_BINDING = ApiKind(_RBAC, "v1", "RoleBinding", "rolebindings")
CLUSTER_ROLE = ApiKind(_RBAC, "v1", "ClusterRole", "clusterroles", False)
CLUSTER_ROLE_BINDING = ApiKind(_RBAC, "v1", "ClusterRoleBinding", "clusterrolebindings", False)
MUTATING = ApiKind(_ADMISSION, "v1", "MutatingWebhookConfiguration", "mutatingwebhookconfigurations", False)
VALIDATING = ApiKind(_ADMISSION, "v1", "ValidatingWebhookConfiguration", "validatingwebhookconfigurations", False)
