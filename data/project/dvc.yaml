# params.yaml names what runs. Each stage leaves a receipt, which `logitproof invalidate` deletes to make it run again.
# Your own model files are only linked, so DVC reads them and never moves them.
stages:
  # DVC cannot see the installed logitproof. These hashes make an upgrade rerun the stages whose code it changed.
  code:
    cmd: logitproof code-hashes results/code
    always_changed: true
    outs:
      - results/code:
          cache: false

  # Links the files that your checkpoints and GGUFs have now. The later stages run again if any of them changed.
  link:
    foreach: ${linked}
    do:
      cmd: logitproof link ${item}
      always_changed: true
      outs:
        - data/models/${item}/source: &uncached
            cache: false
            # Keeps the stage out of DVC's run cache, which would bring a deleted receipt back.
            persist: true

  fetch:
    foreach: ${fetched}
    do:
      cmd: logitproof run model=${item} check=fetch receipt=results/checks/fetch-${item}.json
      deps:
        - results/code/publish
      outs:
        - data/models/${item}/source
        - results/checks/fetch-${item}.json: *uncached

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
      - data/models/${item.model}/${item.type}.gguf: &kept
          # It stays in place when its stage runs again, so that a large file can be replayed.
          persist: true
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
    outs:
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
    outs:
      - results/checks/parity-${item.model}-${item.backend}.json: *uncached

  verify_file:
    foreach: ${files}
    do:
      cmd: logitproof run model=${item} backend=${engine} check=verify receipt=results/checks/verify-${item}.json
      deps:
        - conf/model/${item}.yaml
        - data/models/${item}/source
        - results/code/verify
      outs:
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
      - data/models/${item.model}/like-${item.like}.gguf: *kept
      - results/checks/quantize-${item.model}-${item.like}.json: *uncached

  # One table for all the files in a model's folder.
  quality:
    matrix:
      model: ${measured}
    cmd: >-
      logitproof run model=${item.model} check=quality "check.files=[data/models/${item.model}]" check.chunks=${chunks}
      check.markdown=results/cards/${item.model}.md receipt=results/checks/quality-${item.model}.json
    deps:
      - data/models/${item.model}
      - results/code/publish
    outs:
      - results/cards/${item.model}.md: *uncached
      - results/cards/${item.model}-kl.png: *uncached
      - results/checks/quality-${item.model}.json: *uncached

  ablate:
    foreach: ${swept}
    do:
      cmd: >-
        logitproof run model=${item} check=ablate "check.components=[${components}]"
        check.ablation=${ablation} receipt=results/checks/ablate-${item}.json
      deps:
        - data/models/${item}/source
        - results/code/ablation
      outs:
        - results/checks/ablate-${item}.json: *uncached

  ablate_task:
    matrix:
      model: ${swept}
      task: ${tasks}
    cmd: >-
      logitproof run model=${item.model} check=ablate check.prompts=tasks/${item.task}.jsonl
      "check.components=[${task_components}]" check.ablation=${task_ablation}
      receipt=results/checks/ablate-${item.model}-${item.task}.json
    deps:
      - tasks/${item.task}.jsonl
      - data/models/${item.model}/source
      - results/code/ablation
    outs:
      - results/checks/ablate-${item.model}-${item.task}.json: *uncached

  # Commit figures/ with git. It is what DVC compares, and it holds no run id.
  figures:
    cmd: logitproof figures results/checks figures
    params:
      - params.yaml:
    deps:
      - results/checks
    outs:
      - figures/kl_against_size.json: *uncached
      - figures/error_by_block.json: *uncached
      - figures/ablation_by_block.json: *uncached
    metrics:
      - figures/metrics.json: *uncached

  gate:
    cmd: logitproof gate results/checks results/report.txt
    params:
      - params.yaml:
    deps:
      - results/checks
      - figures/metrics.json
    outs:
      - results/report.txt: *uncached

plots:
  - KL against size:
      template: panels
      x: megabytes
      y: {figures/kl_against_size.json: kl}
      x_label: size (MB)
      y_label: mean KL (nats)
  - Error by block:
      template: panels
      x: block
      y: {figures/error_by_block.json: error}
      y_label: largest relative error
  - Ablation by block:
      template: panels
      x: block
      y: {figures/ablation_by_block.json: effect}
      y_label: largest effect
