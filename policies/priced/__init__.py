"""The `priced` baseline: it books each waiting job where and when a set of prices is lowest."""
