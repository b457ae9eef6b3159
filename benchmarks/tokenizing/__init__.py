"""Tokenising text once with a Hugging Face tokenizer, and reading the tokens back."""
