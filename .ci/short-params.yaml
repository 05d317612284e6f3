# What .ci/pipeline changes in params.yaml. Each stage still runs, on as little as shows that it works.
types: [f32]
like: []
chunks: 1
parity_backends: [numpy]
components: blk.0.attn,blk.29.ffn
planted: llama
census: OlmoeForCausalLM,Mamba2ForCausalLM,SolarOpenForCausalLM
