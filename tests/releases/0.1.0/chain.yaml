version: 1
typical: {rows: 200000.0, nonzeros: 1000000.0}
ranges:
  rows: [50000.0, 500000.0]
  nonzeros: [200000.0, 40000000.0]
kernels:
- name: spmm-1
  seconds:
    v100: {constant: 0.02, nonzeros: 1.0e-09}
    u280: {constant: 0.002, nonzeros: 8.0e-09}
  output_bytes: {rows: 256.0}
- name: gemm-1
  seconds:
    v100: {rows: 3.0e-08}
    u280: {rows: 2.0e-07}
  output_bytes: {rows: 256.0}
- name: spmm-2
  seconds:
    v100: {constant: 0.02, nonzeros: 1.0e-09}
    u280: {constant: 0.002, nonzeros: 8.0e-09}
  output_bytes: {rows: 256.0}
- name: gemm-2
  seconds:
    v100: {rows: 3.0e-08}
    u280: {rows: 2.0e-07}
  output_bytes: {rows: 32.0}
