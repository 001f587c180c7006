kind: AppWrapper.v1beta2.workload.codeflare.dev
plural: appwrappers
suspend: spec.suspend
wraps: {each: spec.components, additions: podSetInfos, declared: podSets}
# The rules for one kind are in the order in which AppWrapper's controller lists its pod sets.
pods:
  - {role: pod, when: {template.kind: Pod}, template: template}
  - role: pods
    when: {template.kind: [Deployment, StatefulSet]}
    template: template.spec.template
    replicas: template.spec.replicas
  - role: job
    when: {template.kind: Job}
    template: template.spec.template
    replicas: {field: template.spec.parallelism, atMost: template.spec.completions}
  - each: template.spec.replicatedJobs
    roleFrom: name
    template: template.spec.template
    replicas:
      - replicas
      - {field: template.spec.parallelism, atMost: template.spec.completions}
  - role: master
    when: {template.spec.pytorchReplicaSpecs.Master: "*"}
    template: template.spec.pytorchReplicaSpecs.Master.template
    replicas: template.spec.pytorchReplicaSpecs.Master.replicas
  - role: worker
    when: {template.spec.pytorchReplicaSpecs.Worker: "*"}
    template: template.spec.pytorchReplicaSpecs.Worker.template
    replicas: template.spec.pytorchReplicaSpecs.Worker.replicas
  - {role: head, when: {template.kind: RayCluster}, template: template.spec.headGroupSpec.template}
  - each: template.spec.workerGroupSpecs
    roleFrom: groupName
    template: template
    replicas: [{field: replicas, atLeast: minReplicas, atMost: maxReplicas}, numOfHosts]
  - {role: head, when: {template.kind: RayJob}, template: template.spec.rayClusterSpec.headGroupSpec.template}
  - each: template.spec.rayClusterSpec.workerGroupSpecs
    roleFrom: groupName
    template: template
    replicas: [{field: replicas, atLeast: minReplicas, atMost: maxReplicas}, numOfHosts]
succeeded:
  - when: {status.phase: Succeeded}
failed:
  - when: {status.phase: Failed}
