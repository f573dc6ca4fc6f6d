# The cluster that with_slurm.sh describes to Slurm.
nodes:
  - name: node1
    cpus: 16
    memory: 16GiB
    labels: {features: "fast,ib"}
    devices: [{kind: gpu, model: v100, count: 4}]
  - name: node2
    cpus: 16
    memory: 16GiB
    labels: {features: ib, partition: small}
    devices: [{kind: gpu, model: v100, count: 4}]
