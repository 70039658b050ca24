"""The jobs of a model that was saved with its tokenizer and settings: embedding texts, and generating them."""
