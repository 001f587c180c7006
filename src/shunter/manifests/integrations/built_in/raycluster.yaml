kind: RayCluster.v1.ray.io
plural: rayclusters
suspend: spec.suspend
pods:
  - role: head
    template: spec.headGroupSpec.template
    vital: true
  - each: spec.workerGroupSpecs
    unless: {suspend: true}
    roleFrom: groupName
    template: template
    replicas:
      - {field: replicas, atLeast: minReplicas, atMost: maxReplicas}
      - numOfHosts
serves: true
refuse:
  - when: {spec.enableInTreeAutoscaling: true}
    because: a queued cluster has a fixed size; turn autoscaling off
