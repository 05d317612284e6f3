# A trace file that an engine wrote.
name: recorded
path: ???
# The type of the engine's KV cache, where the trace does not declare it.
cache_type: null
