# Any model by name, as the plain commands take it.
path: ???
source: null
# What convert writes, and which GGUF of a profile is checked.
type: f32
