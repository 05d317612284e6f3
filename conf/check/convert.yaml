# `make conf` writes this file from the check's settings class.
name: convert
# The GGUF to write; for a profile, data/models/NAME/TYPE.gguf.
out: null
