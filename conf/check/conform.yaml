# `make conf` writes this file from the check's settings class.
name: conform
# The folder that `logitproof kit` wrote.
kit: ???
# A program that runs your engine on {model} and on the JSON list of ids in the file {tokens}, and writes {trace}. It
# runs without a shell, and exits with 77 if the engine refuses the model.
command: null
# The form in which the engine gets each model: checkpoint, f32, f16, q8_0, q4_0. The default is every GGUF, or the
# checkpoint for an engine that is known to take no GGUF.
types: []
# Run only these models, as in llama or 'qwen*'.
models: []
# Leave these models out.
skip: []
# Turn findings of this cause into warnings.
allow: []
# The seconds that a command, or your build of llama.cpp, may take on one file.
timeout: 300.0
# What to call the engine in the result, as in 'my engine 1.2'.
label: null
# Also write the result as JUnit XML here.
junit: null
# Also write the HTML report here.
html: null
