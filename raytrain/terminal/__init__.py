"""What a person sees: a few lines on the plan, a progress bar, and the outcome."""
