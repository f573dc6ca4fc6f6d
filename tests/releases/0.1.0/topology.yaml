nodes:
  - {name: gpu-node, cpus: 8, labels: {room: cold}, devices: [{kind: gpu, model: v100, count: 2, price: 3600}]}
  - {name: fpga-node, cpus: 2, devices: [{kind: fpga, model: u280}]}
