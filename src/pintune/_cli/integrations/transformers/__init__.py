"""Hugging Face classifiers of texts and images, whole or with a PEFT adapter."""
