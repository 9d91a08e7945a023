"""Hugging Face models, whole or with a PEFT adapter."""
