"""Pure `lax.scan` recursions on plain arrays, batched over paths, with time on the first axis."""
