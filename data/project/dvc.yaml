# params.yaml names what runs. Each stage leaves a receipt, which `logitproof invalidate` deletes to make it run again.
# Your own model files are only ever dependencies, which DVC reads and never moves.
stages:
  # DVC cannot see the installed logitproof. These hashes make an upgrade rerun the stages whose code it changed.
  code:
    cmd: logitproof code-hashes results/code
    always_changed: true
    outs:
      - results/code:
          cache: false

  fetch:
    foreach: ${fetched}
    do:
      cmd: logitproof run model=${item} check=fetch receipt=results/checks/fetch-${item}.json
      deps:
        - results/code/publish
      outs:
        - data/models/${item}/source
        - results/checks/fetch-${item}.json: &uncached
            cache: false
            # Keeps the stage out of DVC's run cache, which would bring a deleted receipt back.
            persist: true

  convert:
    matrix:
      model: ${models}
      type: ${types}
    cmd: >-
      logitproof run model=${item.model} model.type=${item.type} check=convert
      receipt=results/checks/convert-${item.model}-${item.type}.json
    deps:
      - data/models/${item.model}/source
      - results/code/publish
    outs:
      - data/models/${item.model}/${item.type}.gguf
      - results/checks/convert-${item.model}-${item.type}.json: *uncached

  verify:
    matrix:
      model: ${models}
      type: ${types}
    cmd: >-
      logitproof run model=${item.model} model.type=${item.type} backend=${engine} check=verify
      receipt=results/checks/verify-${item.model}-${item.type}.json
    deps:
      - data/models/${item.model}/source
      - data/models/${item.model}/${item.type}.gguf
      - results/code/verify
    metrics:
      - results/checks/verify-${item.model}-${item.type}.json: *uncached

  parity:
    matrix:
      model: ${models}
      backend: ${parity_backends}
    cmd: >-
      logitproof run model=${item.model} model.type=f32 backend=${item.backend} check=parity
      receipt=results/checks/parity-${item.model}-${item.backend}.json
    deps:
      - data/models/${item.model}/source
      - data/models/${item.model}/f32.gguf
      - results/code/verify
    metrics:
      - results/checks/parity-${item.model}-${item.backend}.json: *uncached

  verify_file:
    foreach: ${files}
    do:
      cmd: logitproof run model=${item} backend=${engine} check=verify receipt=results/checks/verify-${item}.json
      deps:
        - conf/model/${item}.yaml
        - data/models/${item}/source
        - results/code/verify
      metrics:
        - results/checks/verify-${item}.json: *uncached

  quantize:
    matrix:
      model: ${measured}
      like: ${like}
    cmd: >-
      logitproof run model=${item.model} check=quantize check.like=${item.like} check.chunks=${chunks}
      check.out=data/models/${item.model}/like-${item.like}.gguf
      receipt=results/checks/quantize-${item.model}-${item.like}.json
    deps:
      - data/models/${item.model}/source
      - results/code/publish
    outs:
      - data/models/${item.model}/like-${item.like}.gguf
    metrics:
      - results/checks/quantize-${item.model}-${item.like}.json: *uncached

  # One table for all the files in a model's folder.
  quality:
    matrix:
      model: ${measured}
    cmd: >-
      logitproof run model=${item.model} check=quality 'check.files=[data/models/${item.model}]' check.chunks=${chunks}
      check.markdown=results/cards/${item.model}.md receipt=results/checks/quality-${item.model}.json
    deps:
      - data/models/${item.model}
      - results/code/publish
    outs:
      - results/cards/${item.model}.md: *uncached
      - results/cards/${item.model}-kl.png: *uncached
    metrics:
      - results/checks/quality-${item.model}.json: *uncached

  ablate:
    foreach: ${swept}
    do:
      cmd: >-
        logitproof run model=${item} check=ablate 'check.components=[${components}]'
        receipt=results/checks/ablate-${item}.json
      deps:
        - data/models/${item}/source
        - results/code/ablation
      metrics:
        - results/checks/ablate-${item}.json: *uncached

  gate:
    cmd: logitproof gate results/checks results/report.txt
    params:
      - params.yaml:
    deps:
      - results/checks
    outs:
      - results/report.txt: *uncached
