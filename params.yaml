# What `dvc repro` runs. The values behind these names are in conf/.
models: [smollm2-135m]
# Keep f32 among them: parity runs on it.
types: [f32, q8_0]
engine: llamacpp
# `quantize` makes a file of each of these presets' size.
like: [q4_k_m]
# The most chunks of 512 tokens for `quantize` and `quality`. Two keep the pipeline short; publish from 32 or more.
chunks: 2
parity_backends: [numpy, torch, llamacpp]
# Add `head` for the heat map, which takes four times as long.
components: layer,attn,ffn
# The families to plant faults on. `all` takes every native family, and requires each cause to be named on one.
planted: llama,qwen3_moe,gemma3_text
# The architectures of the census, by transformers' class names. `all` takes each one that llama.cpp's converter knows.
census: all
steering: {model: smollm2-135m-instruct, positive: french, negative: english}
