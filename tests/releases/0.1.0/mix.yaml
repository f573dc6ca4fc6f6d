version: 1
networks:
- name: detector
  priority: 3.0
  min_throughput: 10.0
  max_throughput: 30.0
  kernels:
  - name: stem
    seconds: {gpu: 0.003, big: 0.006, little: 0.015}
    output_bytes: 1600000
  - name: boxes
    seconds: {big: 0.002, little: 0.004}
