# Book every job where it costs least, counting the capacity that it denies to others.
_target_: duetto.policies.priced.policy.Priced
prices: {} # changes to the `Prices` in policies/priced/prices.py, such as +policy.prices.drain=0.3
objective: {} # changes to the weights of slowdown and fee, and to patience, such as +policy.objective.fee=1
depth: 96 # the most jobs that are priced in one round
default_runtime: 3600 # seconds, for a job with no limit, estimate or history
penalty: null # ignored; an earlier release used it
