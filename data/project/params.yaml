# What `dvc repro` runs. Each name is a profile in conf/model/, or one that logitproof ships.
# Checkpoints, which are converted to each type and verified.
models: $models
# Those among them that are downloaded from a pin.
fetched: $fetched
# GGUF files, which are verified as they are.
files: $files
types: [q8_0]
engine: $engine
# Parity needs f32 among the types.
parity_backends: []
swept: $swept
components: layer
