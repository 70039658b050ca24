"""Models of the `transformers` library, from the Hugging Face Hub or a folder, as entry points."""
