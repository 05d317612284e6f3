# Receipts are uncached and ignored by git. Otherwise DVC could restore one without making its MLflow run.
stages:
  fetch:
    matrix:
      model: ${models}
    cmd: logitproof run model=${item.model} check=fetch
    params:
      - conf/model/${item.model}.yaml: [hub]
    deps:
      - src/logitproof/model/hub.py
    outs:
      - data/models/${item.model}/source

  convert:
    matrix:
      model: ${models}
      type: ${types}
    cmd: logitproof run model=${item.model} model.type=${item.type} check=convert
    deps:
      - data/models/${item.model}/source
      - src/logitproof
      - constraints.txt
    outs:
      - data/models/${item.model}/${item.type}.gguf

  verify:
    matrix:
      model: ${models}
      type: ${types}
    cmd: >-
      logitproof run model=${item.model} model.type=${item.type} backend=${engine} check=verify
      receipt=results/checks/verify-${item.model}-${item.type}.json
    params:
      - conf/check/verify.yaml:
      - conf/backend/${engine}.yaml:
    deps:
      - data/models/${item.model}/source
      - data/models/${item.model}/${item.type}.gguf
      - data/prompts
      - conf/tolerance
      - src/logitproof
      - constraints.txt
    metrics:
      - results/checks/verify-${item.model}-${item.type}.json:
          cache: false

  parity:
    matrix:
      model: ${models}
      backend: ${parity_backends}
    cmd: >-
      logitproof run model=${item.model} model.type=f32 backend=${item.backend} check=parity
      receipt=results/checks/parity-${item.model}-${item.backend}.json
    params:
      - conf/check/parity.yaml:
      - conf/backend/${item.backend}.yaml:
    deps:
      - data/models/${item.model}/source
      - data/models/${item.model}/f32.gguf
      - data/prompts
      - conf/tolerance
      - src/logitproof
      - constraints.txt
    metrics:
      - results/checks/parity-${item.model}-${item.backend}.json:
          cache: false

  gate:
    cmd: python -m logitproof.cli.gate results/checks results/gate.json
    params:
      - params.yaml:
    deps:
      - results/checks
      - src/logitproof/cli/gate.py
    outs:
      - results/gate.json:
          cache: false
