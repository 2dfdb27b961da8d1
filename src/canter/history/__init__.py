"""Records, the best of them, tables and plots. Nothing here imports torch."""
