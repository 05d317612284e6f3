defaults:
  - model: smollm2-135m
  - backend: llamacpp
  - check: verify
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

# A file to write the verdict and run id to. The exit code is then 0 whatever the verdict.
receipt: null
# Whether a finished, valid run of the same computation is returned instead of computing it.
replay: true

# Runs are kept in MLflow, so Hydra keeps no folders of its own.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${workspace:}/mlruns/multirun
    subdir: .
  help:
    app_name: logitproof
