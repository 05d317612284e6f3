name: llamacpp
# f32, or f16, which is llama.cpp's own default and is judged more loosely.
cache_type: f32
