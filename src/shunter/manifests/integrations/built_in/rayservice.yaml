kind: RayService.v1.ray.io
plural: rayservices
suspend: spec.rayClusterConfig.suspend
pods:
  - role: head
    template: spec.rayClusterConfig.headGroupSpec.template
    vital: true
  - each: spec.rayClusterConfig.workerGroupSpecs
    unless: {suspend: true}
    roleFrom: groupName
    template: template
    replicas:
      - {field: replicas, atLeast: minReplicas, atMost: maxReplicas}
      - numOfHosts
serves: true
refuse:
  - when: {spec.rayClusterConfig.enableInTreeAutoscaling: true}
    because: a queued service has a fixed size; turn autoscaling off
frozen:
  - path: spec.rayClusterConfig
    because: KubeRay would start a second cluster, which has no quota; run `shunter suspend`, edit it, and resume it
