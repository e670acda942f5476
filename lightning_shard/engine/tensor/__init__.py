"""The sharded tensor: what a weight, a gradient or an optimizer's state is when no rank holds all of it."""
