command: duetto train topology=embedded trainer.steps=200 trainer.actors=0 task.validation_cases=1
  workload.jobs=30 hydra.run.dir=run
label: ''
seed: 0
start_from: null
window: 300
topology:
  nodes:
  - name: board
    cpus: 8
    memory: 8GiB
    rack: cabinet-0
    devices:
    - kind: cpu
      model: big
      cores: 4
      speed: 1
      price: 0.004
      watts: 4.5
      idle_watts: 0.4
    - kind: cpu
      model: little
      cores: 4
      speed: 0.35
      price: 0.001
      watts: 1.2
      idle_watts: 0.1
    - kind: gpu
      model: gpu
      price: 0.008
      watts: 7
      idle_watts: 0.5
    - kind: fpga
      model: fabric
      price: 0.006
      watts: 3
      idle_watts: 0.8
      reconfiguration: 200ms
  links:
  - between:
    - big
    - little
    bandwidth: 8000000000
  - between:
    - big
    - gpu
    bandwidth: 8000000000
    latency: 50us
  - between:
    - little
    - gpu
    bandwidth: 4000000000
    latency: 50us
  - between:
    - big
    - fabric
    bandwidth: 2000000000
    latency: 20us
  - between:
    - little
    - fabric
    bandwidth: 2000000000
    latency: 20us
  - between:
    - gpu
    - fabric
    bandwidth: 2000000000
    latency: 70us
workload:
  _target_: duetto.platform.workloads.sessions.Sessions
  jobs: 30
  load: 0.9
  runtime: 2h
  kinds:
    gpu: 0.65
    cpu: 0.25
    fpga: 0.1
  told: noisy
  speeds_told: true
  gangs: 0.03
  parts: 0.1
  urgent: 0
trainer:
  steps: 200
  time: null
  actors: 0
  device: auto
  threads: 1
  validate_every: 100000
  validate_first: true
  schedule:
    shape: linear
    warm_up: 0
    final: 0.4
  averaging: 0.25
  max_gradient_norm: 0.5
  normalize_advantages: none
  value_weight: 0.5
  entropy_weight: 0
  imitation:
    share: 0
    rollouts: 8
    epochs: 2
    minibatch: 256
    learning_rate: 0.001
    value_weight: 0.5
  algorithm: ppo
  learning_rate: 0.001
  rollouts: 8
  epochs: 4
  minibatch: 256
  clip: 0.2
  target_kl: 0.02
task:
  _target_: duetto.policies.dual.task.DualTask
  topology:
    nodes:
    - name: board
      cpus: 8.0
      memory: 8589934592
      rack: cabinet-0
      devices:
      - kind: cpu
        model: big
        speed: 1.0
        price: 0.004
        watts: 4.5
        idle_watts: 0.4
        cores: 4
      - kind: cpu
        model: little
        speed: 0.35
        price: 0.001
        watts: 1.2
        idle_watts: 0.1
        cores: 4
      - kind: gpu
        model: gpu
        price: 0.008
        watts: 7.0
        idle_watts: 0.5
      - kind: fpga
        model: fabric
        price: 0.006
        watts: 3.0
        idle_watts: 0.8
        reconfiguration: 0.2
    links:
    - between:
      - big
      - little
      bandwidth: 8000000000.0
    - between:
      - big
      - gpu
      bandwidth: 8000000000.0
      latency: 4.9999999999999996e-05
    - between:
      - little
      - gpu
      bandwidth: 4000000000.0
      latency: 4.9999999999999996e-05
    - between:
      - big
      - fabric
      bandwidth: 2000000000.0
      latency: 1.9999999999999998e-05
    - between:
      - little
      - fabric
      bandwidth: 2000000000.0
      latency: 1.9999999999999998e-05
    - between:
      - gpu
      - fabric
      bandwidth: 2000000000.0
      latency: 7.0e-05
  workload:
    _target_: duetto.platform.workloads.sessions.Sessions
    jobs: 30
    load: 0.9
    runtime: 2h
    kinds:
      gpu: 0.65
      cpu: 0.25
      fpga: 0.1
    told: noisy
    speeds_told: true
    gangs: 0.03
    parts: 0.1
    urgent: 0
  objective:
    slowdown: 0.03
    fee: 0.1
    long_waits: 0.01
    patience: 18
  network:
    width: 24
    summaries: 3
    attention: true
  exploration: 1.3
  validation_cases: 1
  families:
    gpu: 0
    team: 0
    batch: 0
  family_jobs: 300
choices:
  sweep: null
  task: dual
  trainer: ppo
  workload: mixed
  topology: embedded
