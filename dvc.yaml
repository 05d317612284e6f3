# Receipts are uncached and ignored by git, and `persist` keeps their stages out of DVC's run cache.
# Otherwise DVC could restore one without making its MLflow run, or bring back one that `invalidate` deleted.
vars:
  # `dvc exp run --temp` and `--queue` run in a copy of the checkout. This makes them use the copy's code and conf/.
  - here: env PYTHONPATH="$PWD/src"

stages:
  # One hash for each package with checks, of all the code that it may import. A stage depends on that of its check.
  code:
    cmd: ${here} logitproof code-hashes results/code
    always_changed: true
    outs:
      - results/code:
          cache: false

  fetch:
    matrix:
      model: ${models}
    cmd: ${here} logitproof run model=${item.model} check=fetch receipt=results/checks/fetch-${item.model}.json
    params:
      - conf/model/${item.model}.yaml: [hub]
    deps:
      - results/code/publish
    outs:
      - data/models/${item.model}/source
      - results/checks/fetch-${item.model}.json: &uncached
          cache: false
          persist: true

  convert:
    matrix:
      model: ${models}
      type: ${types}
    cmd: >-
      ${here} logitproof run model=${item.model} model.type=${item.type} check=convert
      receipt=results/checks/convert-${item.model}-${item.type}.json
    deps:
      - data/models/${item.model}/source
      - results/code/publish
      - constraints.txt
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
      ${here} logitproof run model=${item.model} model.type=${item.type} backend=${engine} check=verify
      receipt=results/checks/verify-${item.model}-${item.type}.json
    params:
      - conf/check/verify.yaml:
      - conf/backend/${engine}.yaml:
    deps:
      - data/models/${item.model}/source
      - data/models/${item.model}/${item.type}.gguf
      - results/code/verify
      - constraints.txt
    outs:
      - results/checks/verify-${item.model}-${item.type}.json: *uncached

  parity:
    matrix:
      model: ${models}
      backend: ${parity_backends}
    cmd: >-
      ${here} logitproof run model=${item.model} model.type=f32 backend=${item.backend} check=parity
      receipt=results/checks/parity-${item.model}-${item.backend}.json
    params:
      - conf/check/parity.yaml:
      - conf/backend/${item.backend}.yaml:
    deps:
      - data/models/${item.model}/source
      - data/models/${item.model}/f32.gguf
      - results/code/verify
      - constraints.txt
    outs:
      - results/checks/parity-${item.model}-${item.backend}.json: *uncached

  quantize:
    matrix:
      model: ${models}
      like: ${like}
    cmd: >-
      ${here} logitproof run model=${item.model} check=quantize check.like=${item.like} check.chunks=${chunks}
      check.out=data/models/${item.model}/like-${item.like}.gguf
      receipt=results/checks/quantize-${item.model}-${item.like}.json
    params:
      - conf/check/quantize.yaml:
    deps:
      - data/models/${item.model}/source
      - results/code/publish
      - constraints.txt
    outs:
      - data/models/${item.model}/like-${item.like}.gguf: *kept
      - results/checks/quantize-${item.model}-${item.like}.json: *uncached

  # One table for all the files in a model's folder.
  quality:
    matrix:
      model: ${models}
    cmd: >-
      ${here} logitproof run model=${item.model} check=quality 'check.files=[data/models/${item.model}]'
      check.chunks=${chunks} check.markdown=results/cards/${item.model}.md
      receipt=results/checks/quality-${item.model}.json
    params:
      - conf/check/quality.yaml:
    deps:
      - data/models/${item.model}
      - results/code/publish
      - constraints.txt
    outs:
      - results/cards/${item.model}.md: *uncached
      - results/cards/${item.model}-kl.png: *uncached
      - results/checks/quality-${item.model}.json: *uncached

  ablate:
    matrix:
      model: ${models}
    cmd: >-
      ${here} logitproof run model=${item.model} check=ablate 'check.components=[${components}]'
      receipt=results/checks/ablate-${item.model}.json
    params:
      - conf/check/ablate.yaml:
    deps:
      - data/models/${item.model}/source
      - results/code/ablation
      - constraints.txt
    outs:
      - results/checks/ablate-${item.model}.json: *uncached

  calibrate:
    cmd: >-
      ${here} logitproof run model=${steering.model} check=calibrate check.positive=${steering.positive}
      check.negative=${steering.negative} check.out=results/vector.gguf receipt=results/checks/calibrate.json
    params:
      - conf/model/${steering.model}.yaml:
      - conf/check/calibrate.yaml:
    deps:
      - results/code/steering
      - constraints.txt
    outs:
      - results/vector.gguf
      - results/checks/calibrate.json: *uncached

  corrupt:
    cmd: ${here} logitproof run check=malformed_corpus receipt=results/checks/malformed_corpus.json
    deps: &contract
      - results/code/contract
      - conf
      - constraints.txt
      - pyproject.toml
    outs:
      - data/fixtures/malformed
      - results/checks/malformed_corpus.json: *uncached

  pairs:
    cmd: ${here} python -m logitproof.contract.pairs data/fixtures/pairs
    deps: *contract
    outs:
      - data/fixtures/pairs

  plant:
    cmd: >-
      ${here} logitproof run check=planted_faults 'check.families=[${planted}]'
      receipt=results/checks/planted_faults.json
    deps: *contract
    outs:
      - results/checks/planted_faults.json: *uncached

  # The folder stays in place, so that a run that was interrupted goes on with the next architecture.
  census:
    cmd: >-
      ${here} logitproof run check=census 'check.architectures=[${census}]'
      receipt=results/checks/census.json
    deps: *contract
    outs:
      - data/fixtures/census: *uncached
      - results/census.md: *uncached
      - results/checks/census.json: *uncached

  # Each check fetches its pinned model and converts it afresh, so the pins are its only inputs besides the code.
  prove:
    foreach:
      - synthetic_operator_microcases
      - synthetic_layer_taps
      - three_way_oracle_independence
      - cache_equivalence
      - near_tie_logits
      - fault_injection
      - deterministic_regeneration
      - artifact_schema_complete
      - provenance_complete
      - tokenizer_dual_source_agreement
      - raw_prompt_identity
      - real_candidate_conversion
      - real_candidate_logits
      - independent_reproduction
    do:
      cmd: ${here} logitproof run check=${item} receipt=results/checks/${item}.json
      deps: *contract
      outs:
        - results/checks/${item}.json: *uncached

  # Commit figures/ with git. It is what DVC compares, and it holds no run id.
  figures:
    cmd: ${here} logitproof figures results/checks figures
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
    cmd: ${here} logitproof gate results/checks results/report.txt
    params:
      - params.yaml:
    deps:
      - results/checks
      - figures/metrics.json
      - results/code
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
