"""Objectives that need more than one pass and its labels: preferences, distillation, embeddings and GRPO."""
