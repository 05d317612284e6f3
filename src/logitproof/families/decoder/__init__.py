"""What Llama and its close kin share: their settings, and how a config and a GGUF state them."""
