"""The only place that uses torch's private names. Only graphs need them: eager steps do without any that is gone."""
