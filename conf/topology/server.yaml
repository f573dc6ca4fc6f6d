# An invented two-socket server for workflows: 24 threads, 4 GPUs and 2 FPGAs, with other tenants on all that they share.
# The links' bandwidth is that between host and GPU on StarPU's machine sirocco.
# docs/research/workflows.md explains `shared`.
nodes:
  - name: server
    cpus: 24
    devices:
      - {kind: gpu, model: gpu, count: 4}
      - {kind: fpga, model: fpga, count: 2, reconfiguration: 1s}
    shared:
      - {name: core-0, kind: core, cpus: [0, 12], hidden_load: 0.2}
      - {name: core-1, kind: core, cpus: [1, 13], hidden_load: 0.2}
      - {name: core-2, kind: core, cpus: [2, 14], hidden_load: 0.2}
      - {name: core-3, kind: core, cpus: [3, 15], hidden_load: 0.2}
      - {name: core-4, kind: core, cpus: [4, 16], hidden_load: 0.2}
      - {name: core-5, kind: core, cpus: [5, 17], hidden_load: 0.2}
      - {name: core-6, kind: core, cpus: [6, 18], hidden_load: 0.2}
      - {name: core-7, kind: core, cpus: [7, 19], hidden_load: 0.2}
      - {name: core-8, kind: core, cpus: [8, 20], hidden_load: 0.2}
      - {name: core-9, kind: core, cpus: [9, 21], hidden_load: 0.2}
      - {name: core-10, kind: core, cpus: [10, 22], hidden_load: 0.2}
      - {name: core-11, kind: core, cpus: [11, 23], hidden_load: 0.2}
      - {name: memory-0, kind: memory, cpus: [0, 1, 2, 3, 4, 5, 12, 13, 14, 15, 16, 17], hidden_load: 0.3}
      - {name: memory-1, kind: memory, cpus: [6, 7, 8, 9, 10, 11, 18, 19, 20, 21, 22, 23], hidden_load: 0.3}
      - {name: pcie-0, kind: pcie, gpus: [0, 1], hidden_load: 0.3}
      - {name: pcie-1, kind: pcie, gpus: [2, 3], hidden_load: 0.3}
      - {name: pcie-2, kind: pcie, fpgas: [0, 1], hidden_load: 0.3}
links:
  - {between: [cpu, gpu], bandwidth: 10500000000}
  - {between: [cpu, fpga], bandwidth: 10500000000}
