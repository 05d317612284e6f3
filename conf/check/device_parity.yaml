# `make conf` writes this file from the check's settings class.
name: device_parity
# Where logitproof's own arithmetic runs: cpu, cuda or cuda:N.
device: cuda
