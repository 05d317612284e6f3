"""One small interface for steering, over the native engine and over transformers."""
