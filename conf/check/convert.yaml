# The type is model.type.
name: convert
# null writes a profile to data/models/NAME/TYPE.gguf.
out: null
